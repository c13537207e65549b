// CUDA's math library, for float and double. The emulator replaces this file.
#pragma once

#define LIBRARY_FUNCTION(name) ::name
