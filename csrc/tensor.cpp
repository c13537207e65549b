#include "tensor.h"

#include <algorithm>
#include <numeric>

namespace lstm {
namespace {

constexpr const char* kChanged =
    "a tensor changed its shape, dtype or device during a layer's call";

// The memory layout of DLPack 1.x's DLManagedTensorVersioned.
struct OwnedTensor {
  uint32_t major, minor;
  void* context;
  void (*release)(void* self);
  uint64_t flags;
  TensorView view;
};

// The memory layout of DLPack 1.x's DLPackExchangeAPI, up to the last entry in use.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;  // an older major version's, or null
  void *allocate, *export_owning;
  int (*import_owning)(OwnedTensor* tensor, PyObject** object);
  int (*export_view)(void* object, TensorView* view);
};

struct Torch {
  py::handle tensor_type, parameter_type, is_neg;
  const ExchangeApi* api;
};

const Torch& torch() {
  static Torch found{};  // guarded by the GIL, and never released
  if (!found.api) {
    const py::module_ module = py::module_::import("torch");
    found.tensor_type = py::object(module.attr("Tensor")).release();
    found.parameter_type = py::object(module.attr("nn").attr("Parameter")).release();
    found.is_neg = py::object(found.tensor_type.attr("is_neg")).release();
    const ExchangeApi* api = found.tensor_type.attr("__dlpack_c_exchange_api__")
                                 .cast<py::capsule>()
                                 .get_pointer<ExchangeApi>();
    while (api && api->major != 1) api = api->previous;
    if (!api) throw py::import_error("this torch has no DLPack 1.x: upgrade lstm_ext");
    found.api = api;
  }
  return found;
}

// torch keeps some negations as a flag, which DLPack drops.
bool is_negated(py::handle tensor) {
  const auto flag =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(torch().is_neg.ptr(), tensor.ptr()));
  if (!flag) throw py::error_already_set();
  return flag.ptr() == Py_True;
}

py::object torch_dtype(Dtype dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "float16", "bfloat16"};
  return py::module_::import("torch").attr(kNames[static_cast<int>(dtype)]);
}

}  // namespace

TensorView::TensorView(py::handle tensor) {
  if (torch().api->export_view(tensor.ptr(), this) != 0) throw py::error_already_set();
}

void find_torch() { torch(); }

bool try_view(py::handle tensor, TensorView& view) {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(torch().tensor_type) && !type.is(torch().parameter_type)) return false;
  if (torch().api->export_view(tensor.ptr(), &view) == 0) return true;
  PyErr_Clear();
  return false;
}

py::object quick_tensor(const TensorView& like) {
  constexpr uintptr_t kAlignment = 64;  // as torch's
  void* const memory =
      ::operator new(sizeof(OwnedTensor) + kAlignment + like.size() * size_of(like.dtype()));
  auto* const owned = new (memory) OwnedTensor{1, 0, nullptr, ::operator delete, 0, like};
  owned->view.data = reinterpret_cast<char*>(round_up(uintptr_t(owned + 1), kAlignment));
  owned->view.byte_offset = 0;
  PyObject* tensor;
  if (torch().api->import_owning(owned, &tensor) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(tensor);
}

Dtype TensorView::dtype() const {
  constexpr uint8_t kBfloatCode = 4;
  if (type_code == kBfloatCode) return Dtype::kBfloat16;
  return type_bits == 64 ? Dtype::kFloat64 : type_bits == 32 ? Dtype::kFloat32 : Dtype::kFloat16;
}

i64 TensorView::size() const {
  return std::accumulate(shape, shape + rank, 1ll, std::multiplies());
}

bool TensorView::contiguous() const {
  int64_t expected = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

Dtype dtype_of(py::handle given) {
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64, Dtype::kFloat16, Dtype::kBfloat16}) {
    if (given.is(torch_dtype(dtype))) return dtype;
  }
  throw py::type_error("the kernels do not serve this dtype");
}

PyObject* signature(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  std::vector<int64_t> words;
  words.reserve(64);
  const auto add = [&](py::handle tensor) {
    TensorView view;
    if (!try_view(tensor, view)) return false;
    words.push_back(view.rank | view.type_code << 8 | view.type_bits << 16 |
                    int64_t(view.device_type) << 24 | int64_t(view.device_index) << 32);
    words.insert(words.end(), view.shape, view.shape + view.rank);
    return true;
  };
  for (PyObject* const* at = arguments; at < arguments + count; ++at) {
    if (*at == Py_None) {
      words.push_back(-1);
    } else if (PyTuple_CheckExact(*at) || PyList_CheckExact(*at)) {
      PyObject** const items = PySequence_Fast_ITEMS(*at);
      words.push_back(-2 - PySequence_Fast_GET_SIZE(*at));
      if (!std::all_of(items, items + PySequence_Fast_GET_SIZE(*at), add)) Py_RETURN_NONE;
    } else if (!add(*at)) {
      Py_RETURN_NONE;
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                   words.size() * sizeof(int64_t));
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
}

Tensors::Tensors(py::handle like, Dtype dtype, i64 alignment)
    : like_(like), like_view_(like), dtype_(dtype), alignment_(alignment) {
  if (like_view_.dtype() != dtype) throw std::runtime_error(kChanged);
}

TensorView Tensors::checked(py::handle tensor, i64 size) const {
  const TensorView view(tensor);
  if (view.size() != size || view.device_type != like_view_.device_type ||
      view.device_index != like_view_.device_index) {
    throw std::runtime_error(kChanged);
  }
  if (!view.data && size > 0)
    throw std::runtime_error("a tensor that a layer needs has no storage");
  return view;
}

TensorView Tensors::read(py::handle tensor, const TensorView& view, bool is_laid_out) {
  const bool aligned = reinterpret_cast<uintptr_t>(view.start()) % alignment_ == 0;
  if (is_laid_out && aligned && view.dtype() == dtype_ && !is_negated(tensor)) return view;
  const py::object copy = like_.attr("new_empty")(tensor.attr("shape"));
  return TensorView(copies_.emplace_back(copy.attr("copy_")(tensor.attr("detach")())));
}

Array Tensors::input(py::handle tensor, i64 size) {
  if (tensor.is_none()) return {nullptr, dtype_};
  const TensorView view = checked(tensor, size);
  return {read(tensor, view, view.contiguous()).start(), dtype_};
}

TensorView Tensors::strided(py::handle tensor, i64 size) {
  const TensorView view = checked(tensor, size);
  const int last = view.rank - 1;
  // Each token must be as well aligned as in a dense tensor.
  const i64 grain = std::gcd(alignment_, view.shape[last] * size_of(dtype_));
  bool is_laid_out = view.shape[last] == 1 || view.strides[last] == 1;
  for (int axis = 0; axis < last; ++axis) {
    is_laid_out &= view.shape[axis] == 1 || view.strides[axis] * size_of(dtype_) % grain == 0;
  }
  return read(tensor, view, is_laid_out);
}

Array Tensors::output(py::handle tensor) const {
  if (tensor.is_none()) return {nullptr, dtype_};
  const TensorView view(tensor);
  return {view.start(), view.dtype()};
}

Buffer Tensors::allocate(i64 elements, Dtype dtype) const {
  py::gil_scoped_acquire gil;
  py::object tensor = like_.attr("new_empty")(ceil_div(elements * size_of(dtype), size_of(dtype_)));
  void* data = TensorView(tensor).start();
  const auto release = [](void* object) {
    py::gil_scoped_acquire gil;
    Py_DECREF(static_cast<PyObject*>(object));
  };
  return {std::shared_ptr<void>(tensor.release().ptr(), release), {data, dtype}};
}

}  // namespace lstm
