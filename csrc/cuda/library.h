// A shared library that is opened at run time, so that the module loads where CUDA is absent.
#pragma once

#include <stdexcept>
#include <string>

#include "system.h"

namespace lstm::cuda {

class Library {
 public:
  explicit Library(const std::string& path) : handle_(system::open_library(path)) {}

  // Looks in the library's dependencies too.
  template <class Function>
  Function* find_or_null(const char* name) const {
    return reinterpret_cast<Function*>(system::find_symbol(handle_, name));
  }
  template <class Function>
  Function* find(const char* name) const {
    if (Function* const function = find_or_null<Function>(name)) return function;
    throw std::runtime_error(std::string(name) + " is missing: CUDA 12 or later is needed");
  }

 private:
  void* handle_;
};

}  // namespace lstm::cuda
