#include "bindings/tensors.h"

#include <nanobind/ndarray.h>

namespace kiln::bindings {
namespace {

using View = nb::dlpack::dltensor;

// The start of DLPack's DLPackExchangeAPI, whose functions cost far less than a tensor's
// attributes.
struct Exchange {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*view_of)(void* tensor, View* view);  // Nonzero with a Python error.
};

nb::dlpack::dtype code_of(DType t) {
  using enum nb::dlpack::dtype_code;
  const auto code = t == DType::bf16   ? Bfloat
                    : t == DType::e4m3 ? Float8_E4M3FN
                    : t == DType::e5m2 ? Float8_E5M2
                    : is_float(t)      ? Float
                    : t == DType::b8   ? Bool
                    : t == DType::u8   ? UInt
                                       : Int;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * byte_size(t)), 1};
}

// Looked up once, and never released: engines may outlive the interpreter's modules.
struct Torch {
  static nb::handle name(const char* text) { return PyUnicode_InternFromString(text); }
  nb::handle member(const char* text) const { return nb::object(module.attr(text)).release(); }

  nb::handle module = nb::module_::import_("torch").release();
  nb::handle tensor = member("Tensor"), empty_strided = member("empty_strided");
  nb::handle strided = member("strided");
  nb::handle raw_stream =
      nb::getattr(member("_C"), "_cuda_getCurrentRawStream", nb::none()).release();
  nb::handle current_device = nb::getattr(member("_C"), "_cuda_getDevice", nb::none()).release();
  // It skips the dispatcher, and allocates on the current device.
  nb::handle quick_empty =
      nb::object(member("_C").attr("_dynamo").attr("guards").attr("_empty_strided_cuda")).release();
  const Exchange* exchange = static_cast<const Exchange*>(
      nb::capsule(tensor.attr("__dlpack_c_exchange_api__")).data("dlpack_exchange_api"));
  std::vector<nb::handle> dtypes =
      mapped(kAllDTypes, [&](DType t) { return member(long_name(t)); });
  nb::handle keywords = nb::make_tuple(name("dtype"), name("device")).release();
  nb::handle data_ptr = name("data_ptr"), is_neg = name("is_neg");
  nb::handle is_inference = name("is_inference"), version = name("_version");
};

const Torch& torch() {
  // The GIL guards this. A static initializer would deadlock if the import released it.
  static const Torch* known = nullptr;
  if (!known) known = new Torch;
  return *known;
}

nb::object tuple_of(const Ints& values) {
  nb::object result = nb::steal(PyTuple_New(std::ssize(values)));
  for (size_t k = 0; k < values.size(); k++)
    PyTuple_SET_ITEM(result.ptr(), k, PyLong_FromLongLong(values[k]));
  return result;
}

std::string text(nb::handle object) { return nb::str(object).c_str(); }

}  // namespace

Address address_of(nb::handle tensor) {
  return static_cast<Address>(PyLong_AsVoidPtr(tensor.attr(torch().data_ptr)().ptr()));
}

nb::object as_complex(nb::handle pairs) { return torch().module.attr("view_as_complex")(pairs); }

int64_t version_of(nb::handle tensor) {
  if (tensor.attr(torch().is_inference)().is(Py_True)) return 0;
  return nb::cast<int64_t>(tensor.attr(torch().version));
}

Device::Device(std::optional<int> index)
    : index_(index.value_or(-1)),
      device_(
          torch().module.attr("device")(index ? fmt::format("cuda:{}", *index).c_str() : "cpu")) {}

Stream Device::current_stream() const {
  return index_ < 0 ? nullptr : PyLong_AsVoidPtr(torch().raw_stream(index_).ptr());
}

uint64_t Device::draw_seed() const {
  if (index_ < 0)
    return nb::cast<int64_t>(empty(DType::i64, {}, {}).attr("random_")().attr("item")());
  // A CUDA generator is a seed and a counter on the host. The counter moves in steps of 4.
  const nb::object generator = torch().module.attr("cuda").attr("default_generators")[index_];
  const auto offset = nb::cast<uint64_t>(generator.attr("get_offset")());
  generator.attr("set_offset")(offset + 4);
  return nb::cast<uint64_t>(generator.attr("initial_seed")()) + offset * 0x2545f4914f6cdd1d;
}

nb::object Device::empty(DType dtype, const Ints& shape, const Ints& strides) const {
  const Torch& t = torch();
  const nb::object sizes = tuple_of(shape), steps = tuple_of(strides);
  PyObject* arguments[] = {sizes.ptr(), steps.ptr(), t.dtypes[static_cast<int>(dtype)].ptr(),
                           device_.ptr()};
  const bool is_current = index_ >= 0 && nb::cast<int>(t.current_device()) == index_;
  PyObject* result =
      is_current ? PyObject_Vectorcall(t.quick_empty.ptr(), arguments, 3, nullptr)
                 : PyObject_Vectorcall(t.empty_strided.ptr(), arguments, 2, t.keywords.ptr());
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

Allocator Device::allocator() const {
  return [this](int64_t bytes) {
    const nb::gil_scoped_acquire gil;
    const nb::handle tensor = empty(DType::u8, {std::max<int64_t>(bytes, 1)}, {1}).release();
    return Memory(address_of(tensor), Allocation{tensor});
  };
}

bool lies_at(nb::handle given, Address address, DType dtype, const Ints& shape,
             const Ints& strides) {
  const Torch& t = torch();
  View view;
  if (!PyObject_TypeCheck(given.ptr(), reinterpret_cast<PyTypeObject*>(t.tensor.ptr())) ||
      t.exchange->view_of(given.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  if (static_cast<Address>(view.data) + view.byte_offset != address ||
      view.dtype != code_of(dtype) || view.ndim != std::ssize(shape))
    return false;
  for (size_t k = 0; k < shape.size(); k++)
    if (view.shape[k] != shape[k] || (shape[k] > 1 && view.strides[k] != strides[k])) return false;
  return true;
}

Argument Device::accept(nb::handle given, const Port& port, const char* role, Ints& sizes) const {
  const Torch& t = torch();
  auto refuse = [&](const std::string& came, const std::string& accepted) {
    fail<InputError>("{} '{}' {}, but the engine accepts {}", role, port.name, came, accepted);
  };
  if (port.size) {
    int64_t value = 0;
    if (!nb::try_cast(given, value)) refuse("is " + text(nb::repr(given)), "an int");
    sizes.push_back(value);
    return {};
  }
  if (!nb::isinstance(given, t.tensor))
    refuse("is of type " + text(nb::inst_name(given)), "a tensor");
  nb::object pairs;
  if (port.is_complex) {
    const nb::object dtype = t.dtypes[static_cast<int>(port.dtype)].attr("to_complex")();
    if (const nb::object came = given.attr("dtype"); !came.is(dtype))
      refuse("has dtype " + text(came), text(dtype));
    if (port.is_written && given.attr("is_conj")().is(Py_True))
      refuse("is a conjugate view", "plain tensors, since the model writes to it");
    given = pairs = t.module.attr("view_as_real")(given.attr("resolve_conj")());
  }
  View view;
  const bool is_plain = t.exchange->view_of(given.ptr(), &view) == 0;
  const int place = index_ < 0 ? nb::device::cpu::value : nb::device::cuda::value;
  if (!is_plain || view.dtype != code_of(port.dtype) || view.device.device_type != place ||
      (index_ >= 0 && view.device.device_id != index_)) {
    PyErr_Clear();
    const nb::handle dtype = t.dtypes[static_cast<int>(port.dtype)];
    if (const nb::object came = given.attr("dtype"); !came.is(dtype))
      refuse("has dtype " + text(came), text(dtype));
    if (const nb::object came = given.attr("device"); !came.equal(device_))
      refuse("is on " + text(came), "tensors on " + text(device_));
    if (const nb::object came = given.attr("layout"); !came.is(t.strided))
      refuse("has layout " + text(came), "dense tensors");
    refuse("has no memory of its own", "ordinary tensors");
  }

  const size_t rank = view.ndim, first = sizes.size();
  sizes.insert(sizes.end(), view.shape, view.shape + rank);
  const std::span<const int64_t> came = std::span(sizes).subspan(first);
  if (rank != port.shape.size())
    refuse(fmt::format("has shape ({}), of rank {}", fmt::join(came, ", "), rank),
           fmt::format("{}, of rank {}", port.accepted_shape(), port.shape.size()));

  Argument result{nb::borrow(given), static_cast<Address>(view.data) + view.byte_offset};
  int64_t elements = 1, reach = 1;
  bool is_dense = true, repeats = false;
  for (size_t k = rank; k-- > 0;) {
    const size_t axis = port.order.empty() ? k : port.order[k];
    const int64_t stride = view.strides[axis];
    is_dense = is_dense && (came[axis] == 1 || stride == elements);
    repeats = repeats || (came[axis] > 1 && stride == 0);
    elements *= came[axis];
    reach += (came[axis] - 1) * stride;
  }
  if (elements == 0) return result;
  if (!result.address) refuse("has no memory of its own", "ordinary tensors");
  result.span = {result.address, result.address + reach * byte_size(port.dtype)};
  if (is_dense && reinterpret_cast<uintptr_t>(result.address) % kAlignment == 0 &&
      given.attr(t.is_neg)().is(Py_False))
    return result;

  const Ints wanted = Sizes()(dense_strides(Shape(came.begin(), came.end()), port.order));
  if ((!is_dense && port.is_stride_sensitive) || (repeats && port.is_written))
    refuse("has strides " + text(given.attr("stride")()),
           fmt::format("({}), since the model writes to it", fmt::join(wanted, ", ")));
  result.tensor = empty(port.dtype, {came.begin(), came.end()}, wanted);
  result.tensor.attr("copy_")(given.attr("detach")());
  result.address = address_of(result.tensor);
  result.is_copy = true;
  return result;
}

}  // namespace kiln::bindings
