#include "tensor.h"

#include <algorithm>
#include <numeric>

namespace lstm {
namespace {

constexpr int32_t kCpu = 1;  // DLPack's device type
constexpr const char* kChanged =
    "a tensor changed its shape, dtype or device during a layer's call";

// The memory layout of DLPack 1.x's DLPackExchangeAPI, up to the last entry in use.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* previous;  // an older major version's, or null
  void *allocate, *export_owning, *import_owning;
  int (*export_view)(void* object, TensorView* view);
};

struct Torch {
  py::handle tensor_type, parameter_type, is_neg, version;
  const ExchangeApi* api;
};

const Torch& torch() {
  static Torch found{};  // guarded by the GIL, and never released
  if (!found.api) {
    const py::module_ module = py::module_::import("torch");
    found.tensor_type = py::object(module.attr("Tensor")).release();
    found.parameter_type = py::object(module.attr("nn").attr("Parameter")).release();
    found.is_neg = py::object(found.tensor_type.attr("is_neg")).release();
    found.version = PyUnicode_InternFromString("_version");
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

// False for anything but an ordinary tensor with memory.
bool try_view(py::handle tensor, TensorView& view) {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(torch().tensor_type) && !type.is(torch().parameter_type)) return false;
  if (torch().api->export_view(tensor.ptr(), &view) == 0) return true;
  PyErr_Clear();
  return false;
}

// Negative for an inference tensor, which has none.
int64_t version_of(py::handle tensor) {
  const auto version =
      py::reinterpret_steal<py::object>(PyObject_GetAttr(tensor.ptr(), torch().version.ptr()));
  if (version) return PyLong_AsLongLong(version.ptr());
  PyErr_Clear();
  return -1;
}

class Hash {
 public:
  void add(uint64_t word) {
    value_ = (value_ ^ word) * 0x9e3779b97f4a7c15;
    value_ ^= value_ >> 32;
  }
  void add(const int64_t* words, int count) {
    for (int index = 0; index < count; ++index) add(words[index]);
  }
  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 1;
};

// Values along the diagonal, which crosses every gate's rows and ends at the last element.
template <class Bits>
uint64_t sample(const TensorView& view) {
  constexpr int kSamples = 16;
  const int last = view.rank - 1;
  const uint64_t rows = last > 0 ? view.shape[0] - 1 : 0, columns = view.shape[last] - 1;
  const Bits* const values = reinterpret_cast<const Bits*>(view.start());
  uint64_t sum = 0;
  UNROLL for (int i = 0; i < kSamples; ++i) {
    const i64 at = rows * i / (kSamples - 1) * view.strides[0] +
                   columns * i / (kSamples - 1) * view.strides[last];
    sum = sum * 0x100000001b3 + values[at];
  }
  return sum;
}

uint64_t sample_on_cpu(const TensorView& view) {
  if (view.device_type != kCpu || !view.data || view.rank == 0 || view.size() == 0) return 0;
  if (view.type_bits == 16) return sample<uint16_t>(view);
  if (view.type_bits == 32) return sample<uint32_t>(view);
  return view.type_bits == 64 ? sample<uint64_t>(view) : 0;
}

int64_t rank_dtype_and_device(const TensorView& view) {
  return view.rank | view.type_code << 8 | view.type_bits << 16 | int64_t(view.device_type) << 24 |
         int64_t(view.device_index) << 32;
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

void TensorView::require_storage() const {
  if (!data && size() > 0) throw std::runtime_error("a tensor that a layer needs has no storage");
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
    words.push_back(rank_dtype_and_device(view));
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

PyObject* fingerprint(PyObject*, PyObject* weights) {
  if (!PyTuple_CheckExact(weights) && !PyList_CheckExact(weights)) Py_RETURN_NONE;
  Hash hash;
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(weights); ++index) {
    const py::handle weight = PySequence_Fast_GET_ITEM(weights, index);
    TensorView view;
    if (!py::type::handle_of(weight).is(torch().parameter_type) || !try_view(weight, view)) {
      Py_RETURN_NONE;
    }
    const int64_t version = version_of(weight);
    if (version < 0 && view.device_type != kCpu) Py_RETURN_NONE;
    hash.add(reinterpret_cast<uintptr_t>(weight.ptr()));
    hash.add(reinterpret_cast<uintptr_t>(view.start()));
    hash.add(version);
    hash.add(rank_dtype_and_device(view));
    hash.add(view.shape, view.rank);
    hash.add(view.strides, view.rank);
    hash.add(sample_on_cpu(view));
  }
  return PyLong_FromUnsignedLongLong(hash.value());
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
  view.require_storage();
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
