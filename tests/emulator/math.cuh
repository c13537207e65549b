// Stands in for csrc/cuda/kernels/primitives/math.cuh, without a header that is slow to compile.
#pragma once

#define LIBRARY_FUNCTION(name) __builtin_##name
