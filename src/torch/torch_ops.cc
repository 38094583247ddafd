// Kiln's ops for libtorch, over libkiln. engine.py and quantize_ops.py in torch_kiln/_runtime
// describe them. The program that links kiln::torch_ops compiles this file.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include <mutex>

#include "kiln/runtime.h"

namespace {

namespace rt = kiln::runtime;

// In the order of kiln::DType.
constexpr at::ScalarType kTypes[] = {at::kBool,  at::kByte,   at::kChar,          at::kShort,
                                     at::kInt,   at::kLong,   at::kHalf,          at::kBFloat16,
                                     at::kFloat, at::kDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2};

at::Tensor as_real(const at::Tensor& x) {
  return x.is_complex() ? at::view_as_real(x.resolve_conj()) : x.resolve_neg();
}

rt::Tensor view_of(const at::Tensor& x) {
  const auto* type = std::find(std::begin(kTypes), std::end(kTypes), x.scalar_type());
  TORCH_CHECK(type != std::end(kTypes), "Kiln takes no tensors of dtype ", x.scalar_type());
  return {static_cast<kiln::DType>(type - kTypes), x.sizes().vec(), x.data_ptr(), x.is_cuda(),
          x.strides().vec()};
}

// `x` itself if its axes lie in this order.
at::Tensor arranged(const at::Tensor& x, const rt::Shape& order) {
  if (order.size() != static_cast<size_t>(x.dim())) return x.contiguous();
  if (x.permute(order).is_contiguous()) return x;
  return at::empty_permuted(x.sizes(), order, x.options()).copy_(x);
}

class Program {
 public:
  explicit Program(const at::Tensor& program) : device_(program.device()), engine_(load(program)) {
    for (const std::string& note : engine_.notes()) TORCH_WARN(note);
  }

  std::vector<at::Tensor> run(at::TensorList weights, at::TensorList state, at::TensorList inputs,
                              at::IntArrayRef sizes) {
    const std::lock_guard lock(mutex_);
    rt::Stream stream = nullptr;
    if (device_.is_cuda())
      stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
    refresh(weights, stream);

    std::vector<at::Tensor> held;
    std::vector<std::pair<at::Tensor, at::Tensor>> copied_back;
    std::vector<rt::Tensor> arguments;
    size_t next_state = 0, next_input = 0, next_size = 0;
    for (const rt::Port& port : engine_.inputs()) {
      if (port.is_int) {
        arguments.push_back({kiln::DType::i64, {}, const_cast<int64_t*>(&sizes.at(next_size++))});
        continue;
      }
      const bool is_state = kinds_[arguments.size()] == 'w';
      const at::Tensor x = as_real(is_state ? state.at(next_state++) : inputs.at(next_input++));
      TORCH_CHECK(x.device() == device_, "input '", port.name, "' is on ", x.device(),
                  ", but the engine is on ", device_);
      arguments.push_back(view_of(held.emplace_back(arranged(x, port.order))));
      if (is_state && !held.back().is_same(x)) copied_back.emplace_back(x, held.back());
    }

    std::vector<at::Tensor> outputs(engine_.outputs().size());
    auto allocate = [&](int k, const rt::Tensor& y) {
      const auto options = at::TensorOptions(device_).dtype(kTypes[static_cast<int>(y.dtype)]);
      return (outputs[k] = at::empty_strided(y.shape, y.strides, options)).data_ptr();
    };
    rt::Context& context = contexts_.try_emplace(stream, engine_, stream).first->second;
    const std::vector<rt::Tensor> results = context.run(arguments, allocate);
    for (auto& [to, from] : copied_back) to.copy_(from);
    for (size_t k = 0; k < outputs.size(); k++) {
      const rt::Port& port = engine_.outputs()[k];
      if (port.is_int)
        outputs[k] = at::scalar_tensor(*static_cast<int64_t*>(results[k].data), at::kLong);
      if (port.is_complex) outputs[k] = at::view_as_complex(outputs[k]);
    }
    return outputs;
  }

  // The spec holds "inputs":"wrs", with a letter for each input.
  void read_kinds(std::string_view spec) {
    constexpr std::string_view kKey = R"("inputs":")";
    const size_t at = spec.find(kKey);
    TORCH_CHECK(at != spec.npos, "this module was saved by a newer Kiln");
    kinds_ = spec.substr(at + kKey.size(), engine_.inputs().size());
  }

 private:
  rt::Engine load(const at::Tensor& program) const {
    const at::Tensor bytes = program.cpu().contiguous();
    rt::Options options;
    options.device = device_.is_cuda() ? device_.index() : rt::kHost;
    options.allocate = [device = device_](int64_t count) {
      const at::Tensor memory = at::empty({count + 1}, at::TensorOptions(device).dtype(at::kByte));
      return std::shared_ptr<void>(memory.data_ptr(), [memory](void*) {});
    };
    return rt::Engine::from_bytes({static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()},
                                  options);
  }

  void refresh(at::TensorList weights, rt::Stream stream) {
    std::vector<std::pair<const void*, int64_t>> stamps;
    for (const at::Tensor& w : weights)
      stamps.emplace_back(w.data_ptr(), w.is_inference() ? 0 : w._version());
    if (stamps == stamps_) return;
    std::vector<at::Tensor> held(weights.begin(), weights.end());
    std::vector<rt::Tensor> views;
    for (const at::Tensor& w : weights) {
      // The view of a packed weight may have more axes than the weight.
      const rt::Shape& shape = engine_.weights().at(views.size()).typical;
      views.push_back(view_of(held.emplace_back(as_real(w).reshape(shape).contiguous())));
    }
    engine_.borrow(views, stream);
    weights_ = std::move(held);
    stamps_ = std::move(stamps);
  }

  at::Device device_;
  std::vector<at::Tensor> weights_;
  rt::Engine engine_;
  std::string kinds_;
  std::mutex mutex_;
  std::vector<std::pair<const void*, int64_t>> stamps_;
  std::map<rt::Stream, rt::Context> contexts_;
};

// An engine is dropped, at the next call of any, once the memory of its program is gone.
std::shared_ptr<Program> program_for(const at::Tensor& bytes, std::string_view spec) {
  using Key = c10::weak_intrusive_ptr<c10::StorageImpl>;
  static std::mutex mutex;
  static auto& known = *new std::map<Key, std::shared_ptr<Program>>;
  const std::lock_guard lock(mutex);
  for (auto at = known.begin(); at != known.end();)
    at = at->first.expired() ? known.erase(at) : std::next(at);
  std::shared_ptr<Program>& program = known[bytes.storage().getWeakStorageImpl()];
  if (program) return program;
  auto made = std::make_shared<Program>(bytes);
  made->read_kinds(spec);
  return program = made;
}

std::vector<at::Tensor> run(const at::Tensor& program, at::TensorList weights, at::TensorList state,
                            at::TensorList inputs, at::IntArrayRef sizes, std::string_view spec) {
  const c10::AutoGradMode no_gradients(false);
  return program_for(program, spec)->run(weights, state, inputs, sizes);
}

std::vector<at::Tensor> call(const at::Tensor& program, at::TensorList weights,
                             at::TensorList state, at::TensorList inputs, at::IntArrayRef sizes,
                             std::string_view spec) {
  std::vector<at::Tensor> copies;
  for (const at::Tensor& x : state) copies.push_back(x.clone());
  std::vector<at::Tensor> results = run(program, weights, copies, inputs, sizes, spec);
  results.insert(results.end(), copies.begin(), copies.end());
  return results;
}

at::Tensor quantize(const at::Tensor& x, const std::optional<at::Tensor>& multiplier,
                    at::ScalarType dtype, int64_t zero) {
  const at::Tensor wide = x.to(at::kFloat);
  const at::Tensor scaled = (multiplier ? wide.mul(*multiplier) : wide).add(zero);
  return (dtype == at::kChar ? scaled.round().clamp(-128, 127) : scaled.clamp(-448, 448)).to(dtype);
}

at::Tensor dequantize(const at::Tensor& given, const at::Tensor& scale, at::ScalarType dtype,
                      int64_t zero) {
  at::Tensor codes = given, steps = scale.to(at::kFloat);
  if (codes.scalar_type() == at::kByte) {
    const at::Tensor halves = at::stack({codes.bitwise_left_shift(4), codes}, -1).flatten(-2);
    codes = halves.view(at::kChar).bitwise_right_shift(4);
  }
  if (steps.dim() > 0 && steps.size(-1) > 1)
    steps = steps.repeat_interleave(codes.size(-1) / steps.size(-1), -1);
  return codes.to(at::kFloat).sub(zero).mul(steps).to(dtype);
}

at::Tensor assuming(const at::Tensor& x, const at::Tensor& holds, std::string_view reason) {
  TORCH_CHECK(holds.item<bool>(), "the engine was compiled for ", reason);
  return x.clone();
}

}  // namespace

TORCH_LIBRARY(kiln, m) {
  m.def(
      "run(Tensor program, Tensor[] weights, Tensor(a!)[] state, Tensor[] inputs, SymInt[] sizes, "
      "str spec) -> Tensor[]");
  m.def(
      "call(Tensor program, Tensor[] weights, Tensor[] state, Tensor[] inputs, SymInt[] sizes, "
      "str spec) -> Tensor[]");
  m.def("quantize(Tensor x, Tensor? multiplier, ScalarType dtype, int zero) -> Tensor");
  m.def("dequantize(Tensor codes, Tensor scale, ScalarType dtype, int zero) -> Tensor");
  m.def("assuming(Tensor x, Tensor holds, str reason) -> Tensor");
}

TORCH_LIBRARY_IMPL(kiln, CompositeExplicitAutograd, m) {
  m.impl("run", run);
  m.impl("call", call);
  m.impl("quantize", quantize);
  m.impl("dequantize", dequantize);
  m.impl("assuming", assuming);
}

TORCH_LIBRARY_IMPL(kiln, Autograd, m) {
  for (const char* name : {"run", "call"}) m.impl(name, torch::CppFunction::makeFallthrough());
}
