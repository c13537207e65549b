// A shared library that is opened at run time, so that the module loads where CUDA is absent.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace lstm::cuda {

class Library {
 public:
  explicit Library(const std::string& path) : handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw std::runtime_error(dlerror());
  }

  // Looks in the library's dependencies too.
  template <class Function>
  Function* find_or_null(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(handle_, name));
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
