#include "kiln/kiln.h"
#include "runtime/host_tensors.h"

using namespace kiln;
using runtime::Tensor;

struct kiln_engine {
  runtime::Engine engine;
};

struct kiln_context {
  runtime::Context context;
  size_t output_count;
  std::vector<Tensor> outputs;
};

namespace {

static_assert(KILN_FLOAT8_E5M2 == static_cast<int>(DType::e5m2));

thread_local char last_error[2048];

template <class F>
kiln_status guarded(F body) noexcept {
  try {
    body();
    return KILN_OK;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof last_error, "%s", error.what());
    if (dynamic_cast<const OutOfMemory*>(&error) || dynamic_cast<const std::bad_alloc*>(&error))
      return KILN_OUT_OF_MEMORY;
    if (dynamic_cast<const InputError*>(&error)) return KILN_INPUT_ERROR;
    if (dynamic_cast<const Unsupported*>(&error)) return KILN_UNSUPPORTED;
    return dynamic_cast<const PlatformError*>(&error) ? KILN_PLATFORM_ERROR : KILN_INTERNAL_ERROR;
  }
}

template <class T>
T* given(T* pointer, const char* name) {
  if (!pointer) fail<InputError>("`{}` is null", name);
  return pointer;
}
#define GIVEN(pointer) given(pointer, #pointer)

Tensor tensor_of(const kiln_tensor& x) {
  if (x.rank < 0 || x.dtype < KILN_BOOL || x.dtype > KILN_FLOAT8_E5M2)
    fail<InputError>("a tensor has the rank {} and the dtype {}", x.rank, x.dtype);
  Tensor result{static_cast<DType>(x.dtype), {}, x.data, x.on_gpu != 0};
  if (x.rank > 0) result.shape.assign(x.shape, GIVEN(x.shape) + x.rank);
  if (x.strides) result.strides.assign(x.strides, x.strides + x.rank);
  return result;
}

runtime::Options options_of(int device, int64_t budget) {
  return {device, 0, budget == KILN_NO_BUDGET ? std::nullopt : std::optional(budget)};
}

const std::vector<runtime::Port>& ports_of(const runtime::Engine& engine, kiln_role role) {
  return role == KILN_INPUTS    ? engine.inputs()
         : role == KILN_OUTPUTS ? engine.outputs()
                                : engine.weights();
}

}  // namespace

const char* kiln_version() { return runtime::version(); }
const char* kiln_last_error() { return last_error; }

kiln_status kiln_load(const char* path, int device, int64_t weight_budget, kiln_engine** engine) {
  return guarded([&] {
    *GIVEN(engine) = nullptr;
    *engine =
        new kiln_engine{runtime::Engine::load(GIVEN(path), options_of(device, weight_budget))};
  });
}

kiln_status kiln_load_bytes(const void* bytes, size_t count, int device, int64_t weight_budget,
                            kiln_engine** engine) {
  return guarded([&] {
    *GIVEN(engine) = nullptr;
    *engine = new kiln_engine{runtime::Engine::from_bytes(
        {static_cast<const char*>(GIVEN(bytes)), count}, options_of(device, weight_budget))};
  });
}

void kiln_engine_free(kiln_engine* engine) { delete engine; }

int kiln_device(const kiln_engine* engine) { return engine ? engine->engine.device() : KILN_HOST; }

const char* kiln_notes(const kiln_engine* engine) {
  thread_local char text[2048] = "";
  guarded([&] {
    const std::string lines = fmt::to_string(fmt::join(GIVEN(engine)->engine.notes(), "\n"));
    std::snprintf(text, sizeof text, "%s", lines.c_str());
  });
  return text;
}

size_t kiln_port_count(const kiln_engine* engine, kiln_role role) {
  return engine ? ports_of(engine->engine, role).size() : 0;
}

kiln_status kiln_get_port(const kiln_engine* engine, kiln_role role, size_t position,
                          kiln_port* port) {
  return guarded([&] {
    const auto& ports = ports_of(GIVEN(engine)->engine, role);
    if (position >= ports.size())
      fail<InputError>("there is no port {}: the engine has {}", position, ports.size());
    const runtime::Port& p = ports[position];
    *GIVEN(port) = {p.name.c_str(),
                    static_cast<int32_t>(p.dtype),
                    p.is_int ? 0 : static_cast<int32_t>(p.min.size()),
                    p.min.data(),
                    p.typical.data(),
                    p.max.data(),
                    p.is_int,
                    p.is_written};
  });
}

kiln_status kiln_refit(kiln_engine* engine, const char* const* names, const kiln_tensor* weights,
                       size_t count) {
  return guarded([&] {
    runtime::NamedTensors named;
    for (size_t k = 0; k < count; k++) named[GIVEN(GIVEN(names)[k])] = tensor_of(GIVEN(weights)[k]);
    GIVEN(engine)->engine.refit(named);
  });
}

kiln_status kiln_refit_file(kiln_engine* engine, const char* safetensors_path) {
  return guarded([&] { GIVEN(engine)->engine.refit(std::string(GIVEN(safetensors_path))); });
}

kiln_status kiln_context_new(const kiln_engine* engine, void* stream, kiln_context** context) {
  return guarded([&] {
    *GIVEN(context) = nullptr;
    const runtime::Engine& loaded = GIVEN(engine)->engine;
    *context = new kiln_context{runtime::Context(loaded, stream), loaded.outputs().size()};
  });
}

void kiln_context_free(kiln_context* context) { delete context; }

kiln_status kiln_run(kiln_context* context, const kiln_tensor* inputs, size_t input_count,
                     kiln_tensor* outputs, size_t output_count) {
  return guarded([&] {
    if (output_count != GIVEN(context)->output_count || (output_count && !outputs))
      fail<InputError>("the engine gives {} outputs, but there is room for {}",
                       context->output_count, outputs ? output_count : 0);
    const std::span given_inputs(input_count ? GIVEN(inputs) : inputs, input_count);
    context->outputs = context->context.run(mapped(given_inputs, tensor_of));
    for (const Tensor& y : context->outputs)
      *outputs++ = {static_cast<int32_t>(y.dtype),
                    static_cast<int32_t>(y.shape.size()),
                    y.shape.data(),
                    runtime::is_dense(y) ? nullptr : y.strides.data(),
                    y.data,
                    y.on_gpu};
  });
}

kiln_status kiln_wait(kiln_context* context) {
  return guarded([&] { GIVEN(context)->context.wait(); });
}

kiln_status kiln_set_checked(kiln_context* context, int is_checked) {
  return guarded([&] { GIVEN(context)->context.set_checked(is_checked != 0); });
}

kiln_status kiln_read(kiln_context* context, const kiln_tensor* tensor, void* to, size_t capacity) {
  return guarded([&] {
    const Tensor x = GIVEN(context)->context.to_host(tensor_of(*GIVEN(tensor)));
    if (x.bytes() > capacity)
      fail<InputError>("the tensor has {} bytes, but there is room for {}", x.bytes(), capacity);
    if (x.bytes() > 0) std::memcpy(GIVEN(to), x.data, x.bytes());
  });
}

kiln_status kiln_reset_state(kiln_context* context) {
  return guarded([&] { GIVEN(context)->context.reset_state(); });
}

kiln_status kiln_seed(kiln_context* context, uint64_t seed) {
  return guarded([&] { GIVEN(context)->context.seed(seed); });
}
