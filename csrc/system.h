// All that the native module needs from the operating system, and what it knows of the processor.
#pragma once

#include <string>

#include "portable.h"

namespace lstm::system {

// Called once as the module is imported, before anything else here.
void initialize();

// What the processor can run, as torch found it.
struct Cpu {
  bool avx2;    // with FMA and F16C
  bool avx512;  // F, BW, DQ and VL
  bool avx_vnni, avx512_vnni, avx512_bf16, amx_bf16;
  bool amd;
  bool neon_dot;
  i64 l1_bytes, l2_bytes;  // of the first core's data caches
};
const Cpu& cpu();

// The path is UTF-8. The library stays loaded for the life of the process.
void* open_library(const std::string& path);
// Null if there is none. Except on Windows, it looks in the library's dependencies too.
void* find_symbol(void* library, const char* name);
// A symbol of the OpenMP runtime that torch runs on, or null. This loads nothing.
void* find_openmp_symbol(const char* name);

// A hint, for whole pages.
void advise_huge_pages(void* begin, i64 bytes);

void call_before_fork(void (*handler)());
// Whether the calling thread came from a fork() that took place before this module was loaded.
bool forked_before_import();

}  // namespace lstm::system
