#include "cpu/target.h"

#include <stdexcept>

#include "cpu/memory.h"
#include "system.h"

namespace lstm::cpu {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace baseline {
extern const Kernels kKernels;
}

namespace {

struct Build {
  std::string name;
  const Kernels* kernels;
  bool vnni;
};

std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
#ifdef __x86_64__
  const system::Cpu& cpu = system::cpu();
  if (cpu.avx512) builds.push_back({"avx512", &avx512::kKernels, cpu.avx512_vnni});
  if (cpu.avx2) builds.push_back({"avx2", &avx2::kKernels, cpu.avx_vnni});
#endif
  builds.push_back({"baseline", &baseline::kKernels, system::cpu().neon_dot});
  return builds;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.push_back(build.name);
  return names;
}

Target::Target(const std::string& instruction_set, int threads, bool vnni)
    : instruction_set_(instruction_set) {
  for (const Build& build : runnable_builds()) {
    if (build.name != instruction_set) continue;
    kernels_ = build.kernels;
    processor_ = {threads, vnni && build.vnni};
    return;
  }
  throw std::invalid_argument("this processor cannot run " + instruction_set);
}

Buffer Target::allocate(i64 elements, Dtype dtype) {
  const std::shared_ptr<char[]> memory = allocate_block(elements * size_of(dtype));
  return {memory, {memory.get(), dtype}};
}

}  // namespace lstm::cpu
