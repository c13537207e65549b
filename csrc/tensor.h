// Reads torch tensors through DLPack's C exchange interface, so that nothing links libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

#include "backend.h"

namespace lstm {

namespace py = pybind11;

// The memory layout of DLPack 1.x's DLTensor.
struct TensorView {
  char* data;
  int32_t device_type, device_index, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  TensorView() = default;
  explicit TensorView(py::handle tensor);
  char* start() const { return data + byte_offset; }

  Dtype dtype() const;
  i64 size() const;
  bool contiguous() const;
  void require_storage() const;
};

// Must come before any other use. Raises if torch's DLPack is of another major version.
void find_torch();

Dtype dtype_of(py::handle torch_dtype);

// Bytes that are the same wherever the arguments' shapes, dtypes and devices are. An argument is
// None, a tensor, or a tuple or list of tensors. None unless all are ordinary tensors with memory.
PyObject* signature(PyObject*, PyObject* const* arguments, Py_ssize_t count);

// A hash that changes when a tensor of this tuple or list is replaced or written to. A write
// through
// `.data` or NumPy leaves no version, so on the CPU it also covers a sample of the values. None
// unless all are Parameters with memory, whose changes would show.
PyObject* fingerprint(PyObject*, PyObject* weights);

// Turns one call's tensors into pointers, and keeps alive the copies that this takes. Each is
// checked for its device and size, which the caller's code may have changed since validation.
class Tensors {
 public:
  // `like` is on the call's device and has its dtype.
  Tensors(py::handle like, Dtype dtype, i64 alignment);

  // Copies the tensor unless it is contiguous, aligned and of the call's dtype. None gives null.
  Array input(py::handle tensor, i64 size);
  // As input(), but only the last axis need be dense.
  TensorView strided(py::handle tensor, i64 size);
  // For contiguous integers and masks.
  template <class T>
  const T* table(py::handle tensor, i64 size) const {
    return tensor.is_none() ? nullptr : reinterpret_cast<const T*>(checked(tensor, size).start());
  }
  // For tensors allocated to be written.
  Array output(py::handle tensor) const;
  // Takes memory from torch's allocator. Callable without the GIL.
  Buffer allocate(i64 elements, Dtype dtype) const;

 private:
  TensorView checked(py::handle tensor, i64 size) const;
  TensorView read(py::handle tensor, const TensorView& view, bool is_laid_out);

  py::handle like_;
  TensorView like_view_;
  Dtype dtype_;
  i64 alignment_;
  std::vector<py::object> copies_;
};

}  // namespace lstm
