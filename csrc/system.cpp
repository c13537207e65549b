#include "system.h"

#include <pybind11/pybind11.h>

#include <fstream>
#include <sstream>
#include <stdexcept>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace lstm::system {

namespace py = pybind11;

namespace {

Cpu found_cpu;
void* openmp_library;

Cpu read_cpu(const py::module_& torch) {
  const py::object get = torch.attr("cpu").attr("get_capabilities")().attr("get");
  const auto has = [&](const char* feature) { return get(feature, false).cast<bool>(); };
  const auto bytes = [&](const char* cache, i64 usual) {
    const i64 reported = get(cache, 0).cast<i64>();  // a virtual machine may hide its caches
    return reported > 0 ? reported : usual;
  };
  Cpu cpu;
  cpu.avx2 = has("avx2") && has("fma3") && has("f16c");
  cpu.avx512 = has("avx512_f") && has("avx512_bw") && has("avx512_dq") && has("avx512_vl");
  cpu.avx_vnni = has("avx_vnni");
  cpu.avx512_vnni = has("avx512_vnni");
  cpu.avx512_bf16 = has("avx512_bf16");
  cpu.amx_bf16 = has("amx_bf16");
  cpu.amd = has("sse4a");  // which no other maker has
  cpu.neon_dot = has("dot");
  cpu.l1_bytes = bytes("l1d_cache_size", 32 << 10);
  cpu.l2_bytes = bytes("l2_cache_size", 512 << 10);
  return cpu;
}

#ifdef _WIN32
// Intel's runtime comes with torch's own builds, and LLVM's with conda's.
void* find_openmp_library(const py::module_&) {
  const HMODULE intel = GetModuleHandleW(L"libiomp5md.dll");
  return intel ? intel : GetModuleHandleW(L"libomp.dll");
}
#else
// The runtime's name varies, but it is among the dependencies of torch's native module.
void* find_openmp_library(const py::module_& torch) {
  const py::bytes path =
      py::module_::import("os").attr("fsencode")(torch.attr("_C").attr("__file__"));
  return dlopen(std::string(path).c_str(), RTLD_LAZY | RTLD_NOLOAD);
}
#endif

}  // namespace

void initialize() {
  const py::module_ torch = py::module_::import("torch");
  found_cpu = read_cpu(torch);
  openmp_library = find_openmp_library(torch);
}

const Cpu& cpu() { return found_cpu; }

void* find_openmp_symbol(const char* name) {
#ifdef __linux__
  // As for torch's own calls, a runtime in LD_PRELOAD comes first.
  if (void* const symbol = dlsym(RTLD_DEFAULT, name)) return symbol;
#endif
  return openmp_library ? find_symbol(openmp_library, name) : nullptr;
}

#ifdef _WIN32

void* open_library(const std::string& path) {
  std::wstring wide(path.size(), 0);
  MultiByteToWideChar(CP_UTF8, 0, path.data(), path.size(), wide.data(), wide.size());
  // The folders that torch has added and the system's, but never the working directory.
  const HMODULE library = LoadLibraryExW(wide.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  if (library) return library;
  const DWORD error = GetLastError();
  throw std::runtime_error("cannot load " + path + ": Windows error " + std::to_string(error));
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void call_before_fork(void (*)()) {}

#else

void* open_library(const std::string& path) {
  if (void* const library = dlopen(path.c_str(), RTLD_NOW)) return library;
  throw std::runtime_error(dlerror());
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

void call_before_fork(void (*handler)()) { pthread_atfork(handler, nullptr, nullptr); }

#endif

#ifdef __linux__

void advise_huge_pages(void* begin, i64 bytes) { madvise(begin, bytes, MADV_HUGEPAGE); }

static const bool kLoadedAfterFork = [] {
  constexpr unsigned kForkedWithoutExec = 0x40;  // the kernel's PF_FORKNOEXEC
  std::string status, skipped;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream after_name(status.substr(status.rfind(')') + 1));
  for (int field = 0; field < 6; ++field) after_name >> skipped;
  unsigned flags = 0;
  after_name >> flags;
  return flags & kForkedWithoutExec;
}();

bool forked_before_import() { return kLoadedAfterFork && syscall(SYS_gettid) == getpid(); }

#else

void advise_huge_pages(void*, i64) {}

bool forked_before_import() { return false; }  // only GNU's OpenMP needs to know

#endif

}  // namespace lstm::system
