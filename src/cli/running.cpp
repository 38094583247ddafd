// `kiln run` and `kiln bench`.
#include <random>

#include "cli/cli.h"
#include "cli/output_files.h"
#include "engine/machine.h"

namespace kiln::cli {
namespace {

using runtime::NamedTensors;
using runtime::Tensor;
using Ports = std::vector<runtime::Port>;
using Inputs = std::vector<std::optional<Tensor>>;

std::vector<std::string> with_loading_options(const std::vector<std::string>& own) {
  return joined(own, {"--device", "--weights", "--weight-budget", "--cache-dir", "--seed"});
}

runtime::Options options_of(const Arguments& arguments) {
  if (arguments.positional.empty()) throw UsageError("an engine file is needed");
  runtime::Options options{.cache_dir = arguments.last("--cache-dir")};
  if (const auto device = arguments.last("--device")) options.device = device_in(*device);
  if (const auto budget = arguments.last("--weight-budget"))
    options.weight_budget =
        *budget == "auto" ? runtime::kAutomaticBudget : number_in(*budget, "--weight-budget", true);
  return options;
}

runtime::Engine load(const Arguments& arguments) {
  auto engine = runtime::Engine::load(arguments.positional[0], options_of(arguments));
  for (const std::string& path : arguments.all("--weights")) engine.refit(path);
  for (const std::string& text : engine.notes()) note(text);
  return engine;
}

runtime::Context context_for(const runtime::Engine& engine, const Arguments& arguments) {
  runtime::Context context(engine);
  if (const auto seed = arguments.last("--seed")) context.seed(number_in(*seed, "--seed"));
  return context;
}

std::string names_of(const Ports& ports) {
  return fmt::format("'{}'", fmt::join(mapped(ports, std::mem_fn(&runtime::Port::name)), "', '"));
}

// Splits off "NAME=", if that names a port.
std::pair<std::string, std::string> split_name(const std::string& word, const Ports& ports) {
  for (const runtime::Port& port : ports)
    if (word.starts_with(port.name + "=")) return {port.name, word.substr(port.name.size() + 1)};
  return {"", word};
}

// Those with names take their own inputs, and the others the rest in order.
void assign(const std::vector<std::pair<std::string, Tensor>>& given, const Ports& ports,
            Inputs& inputs) {
  for (bool by_name : {true, false}) {
    for (const auto& [name, x] : given) {
      if (name.empty() == by_name) continue;
      const auto k = by_name ? std::ranges::find(ports, name, &runtime::Port::name) - ports.begin()
                             : std::ranges::find(inputs, false, &std::optional<Tensor>::has_value) -
                                   inputs.begin();
      if (k == std::ssize(ports))
        fail<InputError>("{}, but the engine takes {}",
                         by_name ? "an input is named '" + name + "'" : "too many inputs came",
                         names_of(ports));
      if (inputs[k]) fail<InputError>("input '{}' is given twice", name);
      inputs[k] = x;
    }
  }
}

Tensor int_tensor(int64_t value) {
  Tensor x = runtime::empty_on_host(DType::i64, {});
  *static_cast<int64_t*>(x.data) = value;
  return x;
}

Inputs read_inputs(const Arguments& arguments, const Ports& ports) {
  std::vector<std::pair<std::string, Tensor>> given;
  for (const std::string& word : std::span(arguments.positional).subspan(1)) {
    const auto [name, text] = split_name(word, ports);
    const bool is_negative = text.starts_with('-');
    if (!text.empty() && text.find_first_not_of("0123456789", is_negative) == text.npos) {
      given.emplace_back(name, int_tensor(number_in(text.substr(is_negative), "an input") *
                                          (is_negative ? -1 : 1)));
      continue;
    }
    const NamedTensors tensors = runtime::read_tensors(text);
    if (!name.empty() && tensors.size() != 1)
      fail<InputError>("'{}' holds {} tensors, so it cannot be the input '{}'", text,
                       tensors.size(), name);
    for (const auto& [own, x] : tensors) {
      const bool is_known = std::ranges::count(ports, own, &runtime::Port::name) > 0;
      given.emplace_back(!name.empty() || (tensors.size() == 1 && !is_known) ? name : own, x);
    }
  }
  Inputs inputs(ports.size());
  assign(given, ports, inputs);
  for (size_t k = 0; k < ports.size(); k++) {
    if (!inputs[k]) continue;
    const std::string what = "input '" + ports[k].name + "'";
    const DType came = inputs[k]->dtype;
    Tensor x = runtime::converted(*inputs[k], ports[k].dtype, what);
    if (came != x.dtype)
      note(fmt::format("{} is cast from {} to {}", what, long_name(came), long_name(x.dtype)));
    inputs[k] = x;
    if (!ports[k].is_written) continue;
    // The file is mapped only for reading.
    inputs[k] = runtime::empty_on_host(x.dtype, x.shape, ports[k].order);
    runtime::copy_elements(*inputs[k], x);
  }
  return inputs;
}

// Floats are drawn from [0, 1). Integers are 0, which is a valid index, and bools true.
Tensor made_up(const runtime::Port& port, const Ints& shape) {
  if (port.is_int) return int_tensor(port.typical[0]);
  runtime::validate({DType::f32, shape, const_cast<Ints*>(&shape)}, "--shape");
  Tensor x = runtime::empty_on_host(is_float(port.dtype) ? DType::f32 : port.dtype, shape);
  std::memset(x.data, port.dtype == DType::b8, x.bytes());
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): runs should be alike.
  for (int64_t k = 0; is_float(port.dtype) && k < x.bytes() / 4; k++)
    static_cast<float*>(x.data)[k] = std::generate_canonical<float, 24>(random);
  return runtime::converted(x, port.dtype, port.name);
}

void make_up_the_rest(const Arguments& arguments, const Ports& ports, Inputs& inputs) {
  std::vector<std::pair<std::string, Tensor>> shapes;
  for (const std::string& word : arguments.all("--shape")) {
    const auto [name, text] = split_name(word, ports);
    Ints& shape = shapes.emplace_back(name, Tensor()).second.shape;
    for (size_t at = 0, end = 0; end != text.npos; at = end + 1) {
      end = text.find_first_of("x,", at);
      shape.push_back(number_in(text.substr(at, end - at), "each size of --shape"));
    }
  }
  assign(shapes, ports, inputs);
  for (size_t k = 0; k < ports.size(); k++) {
    if (inputs[k] && inputs[k]->data) continue;
    if (inputs[k] && ports[k].is_int)
      fail<UsageError>("input '{0}' is an int, which has no --shape. Give it as {0}=N",
                       ports[k].name);
    inputs[k] = made_up(ports[k], inputs[k] ? inputs[k]->shape : ports[k].typical);
  }
}

std::string summary(const std::string& name, const Tensor& y) {
  constexpr int64_t kShown = 8;
  const int64_t count = y.bytes() / byte_size(y.dtype);
  const Tensor first = runtime::converted({y.dtype, {std::min(count, kShown)}, y.data},
                                          is_float(y.dtype) ? DType::f64 : DType::i64, name);
  const auto values = mapped(sequence(0, first.shape[0]), [&](int64_t k) {
    return is_float(y.dtype) ? fmt::format("{:.5g}", static_cast<double*>(first.data)[k])
                             : fmt::to_string(static_cast<int64_t*>(first.data)[k]);
  });
  return fmt::format("{}: {} ({}) {}{}\n", printable(name), long_name(y.dtype),
                     fmt::join(y.shape, ", "), fmt::join(values, " "),
                     count > kShown ? " ..." : "");
}

}  // namespace

int run(std::span<const std::string> words) {
  const Arguments arguments(words, with_loading_options({"--output"}), {});
  options_of(arguments);
  const OutputFiles files(arguments.all("--output"));
  const runtime::Engine engine = load(arguments);
  for (const std::string& word : joined(arguments.positional, arguments.all("--weights")))
    files.refuse_to_replace(split_name(word, engine.inputs()).second);
  const Ports& ports = engine.outputs();
  if (!files.empty() && !files.can_hold(ports.size()))
    fail<UsageError>(
        "the engine gives {}, so it needs one -o FILE.safetensors or {} times -o FILE.npy",
        names_of(ports), ports.size());
  std::vector<Tensor> inputs;
  for (const std::optional<Tensor>& x : read_inputs(arguments, engine.inputs())) {
    const runtime::Port& port = engine.inputs()[inputs.size()];
    if (!x) fail<InputError>("input '{}' is missing: {}", port.name, shape_text(port));
    inputs.push_back(*x);
  }
  runtime::Context context = context_for(engine, arguments);
  context.set_checked(true);
  const auto outputs = mapped(context.run(inputs), [&](auto& y) { return context.to_host(y); });

  if (!files.empty()) files.write(ports, outputs);
  for (size_t k = 0; files.empty() && k < ports.size(); k++)
    say(summary(ports[k].name, outputs[k]));
  return 0;
}

int bench(std::span<const std::string> words) {
  const Arguments arguments(words, with_loading_options({"--shape", "--seconds"}),
                            {"--json", "--steps"});
  const int device = options_of(arguments).device;
  const auto half =
      static_cast<double>(number_in(arguments.last("--seconds").value_or("2"), "--seconds")) / 2;
  try {
    // CUDA's own start is not the engine's.
    if (device != runtime::kHost) Machine::gpu(std::max(device, 0), library_folders());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): loading reports it.
  }
  double start = seconds_now();
  const runtime::Engine engine = load(arguments);
  runtime::Context context = context_for(engine, arguments);
  const double loading = seconds_now() - start;

  Inputs given = read_inputs(arguments, engine.inputs());
  make_up_the_rest(arguments, engine.inputs(), given);
  std::vector<Tensor> inputs;
  for (const runtime::Port& port : engine.inputs()) {
    // In the order of memory, the elements are a row-major tensor.
    Tensor x = runtime::made_dense(
        *given[inputs.size()],
        given[inputs.size()]->shape.size() == port.order.size() ? port.order : Ints());
    const Ints strides = std::exchange(x.strides, {});
    inputs.emplace_back(port.is_int ? x : context.to_device(x)).strides = strides;
  }
  auto timed = [&](int64_t calls) {
    start = seconds_now();
    for (int64_t k = 0; k < calls; k++) context.run(inputs);
    context.wait();
    return seconds_now() - start;
  };
  const double first = timed(1);
  timed(2);
  std::vector<double> times;
  for (const double end = seconds_now() + half; times.size() < 5 || seconds_now() < end;)
    times.push_back(timed(1) * 1e3);
  const double rate = static_cast<double>(times.size()) / timed(std::ssize(times));
  std::ranges::sort(times);
  auto at = [&](size_t percent) { return times[(times.size() - 1) * percent / 100]; };
  const auto steps =
      arguments.has("--steps") ? context.profile(inputs) : std::vector<runtime::StepTime>();
  const std::string where =
      engine.device() == runtime::kHost ? "cpu" : fmt::format("cuda:{}", engine.device());

  if (arguments.has("--json")) {
    const auto listed = mapped(steps, [](const runtime::StepTime& s) {
      return fmt::format(R"({{"name": {}, "tactic": {}, "microseconds": {}}})",
                         runtime::json_quoted(s.name), runtime::json_quoted(s.tactic),
                         s.microseconds);
    });
    say(fmt::format(
        R"({{"device": "{}", "load_seconds": {}, "first_call_seconds": {}, "calls": {}, )"
        R"("latency_ms": {{"min": {}, "p50": {}, "p90": {}, "p99": {}, "max": {}}}, )"
        R"("calls_per_second": {}, "steps": [{}]}})"
        "\n",
        where, loading, first, times.size(), at(0), at(50), at(90), at(99), at(100), rate,
        fmt::join(listed, ", ")));
    return 0;
  }
  say(fmt::format(
      "device      {}\nload        {:.3f} s, and {:.3f} s for the first call\n"
      "latency     min {:.3f}  p50 {:.3f}  p90 {:.3f}  p99 {:.3f}  max {:.3f} ms over {} calls\n"
      "throughput  {:.1f} calls/s\n",
      where, loading, first, at(0), at(50), at(90), at(99), at(100), times.size(), rate));
  for (const runtime::StepTime& s : steps)
    say(fmt::format("{:10.1f} us  {}: {}\n", s.microseconds, printable(s.name), s.tactic));
  return 0;
}

}  // namespace kiln::cli
