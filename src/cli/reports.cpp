// `kiln inspect`.
#include "cli/cli.h"
#include "cuda/architecture.h"
#include "engine/samples.h"
#include "runtime/state.h"

namespace kiln::cli {
namespace {

using runtime::json_quoted;

struct Report {
  runtime::Ports ports;
  std::string planned_for;
  std::vector<std::string> steps;  // Of the first program.
  // For each program, what it needs of the inputs' sizes beyond the ranges of `ports`.
  std::vector<std::vector<std::string>> conditions;
  // Bytes: in the file, on the device, of each context's state, and of scratch at typical shapes.
  int64_t stored = 0, resident = 0, state = 0, scratch = 0;
  int missing = 0;  // Weights.
};

std::vector<std::vector<std::string>> conditions_of(const Signature& all) {
  if (all.programs.empty()) return {all.conditions()};
  return mapped(all.programs, [&](const Signature& program) {
    std::vector<std::string> lines;
    for (size_t k = 0; const Port& port : program.inputs)
      if (port.accepted_shape() != all.inputs[k++].accepted_shape())
        lines.push_back(fmt::format("{} is {}", port.name, port.accepted_shape()));
    return joined(std::move(lines), program.conditions());
  });
}

Report report_on(const EngineFile& file) {
  const Manifest& manifest = file.manifest;
  Report r{runtime::Ports(file), manifest.code.empty() ? "sm_80" : manifest.code[0].arch};
  std::set<Address> seen;
  for (size_t k = 0; const Port& port : stored_ports(file.signature, manifest.state)) {
    if (k >= r.ports.weights.size()) r.state += bytes_of(port);
    Address address = file.tensors[k++].address;
    r.missing += !address;
    if (address && bytes_of(port) > 0 && seen.insert(address).second) r.stored += bytes_of(port);
  }
  PassOptions passes;
  try {
    const auto gpu = cuda::Architecture::named(r.planned_for);
    const auto card = manifest.code.empty() ? std::nullopt : manifest.code[0].card;
    passes = cuda::pass_options(card ? gpu.on(*card) : gpu);
  } catch (const InputError&) {  // It was built on a GPU of which Kiln has no typical figures.
    passes = cuda::pass_options(r.planned_for = "sm_80");
  }
  const Plans plans = plan_programs(file.graph, passes, {manifest.precision});
  const Plan& plan = plans.of_programs[0];
  r.steps = mapped(plan.run, std::mem_fn(&Step::title));
  r.conditions = conditions_of(file.signature);
  for (int64_t bytes : constant_bytes(plans.whole)) r.resident += std::max<int64_t>(bytes, 0);
  Arena arena(plan.run, plan.buffers);
  const Sizes sizes = sample_sizes(Signature::of_one_program(file.graph), plan, {})[0];
  for (Stage stage : stages_of(plan.run)) arena.place(stage, sizes);
  r.scratch = arena.bytes();
  return r;
}

template <class Range, class F>
std::string json_list(const Range& items, F f) {
  return fmt::format("[{}]", fmt::join(mapped(items, f), ", "));
}

std::string as_json(const Manifest& manifest, const Report& r) {
  auto port = [](const runtime::Port& p) {
    return fmt::format(
        R"({{"name": {}, "dtype": "{}", "min": {}, "typical": {}, "max": {}, "is_int": {}, "is_written": {}}})",
        json_quoted(p.name), long_name(p.dtype), p.min, p.typical, p.max, p.is_int, p.is_written);
  };
  auto code = [](const cuda::Code& c) {
    return fmt::format(R"({{"arch": {}, "cuda": {}, "kernels": {}}})", json_quoted(c.arch),
                       c.toolkit, c.kernels.size());
  };
  return fmt::format(
      R"({{"producer": {}, "inputs": {}, "outputs": {}, "weights": {}, "missing_weights": {}, )"
      R"("programs": {}, "code": {}, "planned_for": {}, "steps": {}, )"
      R"("bytes": {{"stored": {}, "weights": {}, "state": {}, "scratch": {}}}}})"
      "\n",
      json_quoted(manifest.producer), json_list(r.ports.inputs, port),
      json_list(r.ports.outputs, port), json_list(r.ports.weights, port), r.missing,
      json_list(r.conditions, [](const auto& lines) { return json_list(lines, json_quoted); }),
      json_list(manifest.code, code), json_quoted(r.planned_for), json_list(r.steps, json_quoted),
      r.stored, r.resident, r.state, r.scratch);
}

std::string as_text(const Manifest& manifest, const Report& r) {
  std::string out;
  auto line = [&](std::string_view label, const std::string& text) {
    out += fmt::format("{:9}{}\n", label, printable(text));
  };
  auto units = [](int64_t bytes) { return in_units(static_cast<double>(bytes)); };
  line("made by", manifest.producer);
  for (const runtime::Port& p : r.ports.inputs)
    line("input",
         fmt::format("{}: {}{}", p.name, shape_text(p), p.is_written ? ", written in place" : ""));
  for (const runtime::Port& p : r.ports.outputs) line("output", p.name + ": " + shape_text(p));
  for (size_t k = 0; k < r.conditions.size(); k++) {
    if (r.conditions.size() > 1)
      line("program", fmt::format("{} of {}", k + 1, r.conditions.size()));
    for (const std::string& condition : r.conditions[k]) line("only if", condition);
  }
  line("weights", fmt::format("{}, of which {} are left out; {} of tensors in the file",
                              r.ports.weights.size(), r.missing, units(r.stored)));
  for (const cuda::Code& c : manifest.code)
    line("code", fmt::format("{}: {} kernels from CUDA {}", c.arch, c.kernels.size(), c.toolkit));
  if (manifest.code.empty()) line("code", "none: kernels are compiled when it is loaded on a GPU");
  line("memory", fmt::format("{} of weights, {} of state, {} of scratch at the typical shapes",
                             units(r.resident), units(r.state), units(r.scratch)));
  line("steps", fmt::format("{}, as planned for {}", r.steps.size(), r.planned_for));
  for (int k = 0; const std::string& step : r.steps) line(fmt::format("{:7}", k++), step);
  return out;
}

}  // namespace

int inspect(std::span<const std::string> words) {
  const Arguments arguments(words, {}, {"--json"});
  if (arguments.positional.size() != 1) throw UsageError("inspect takes one engine file");
  const auto file = EngineFile::open(arguments.positional[0]);
  say((arguments.has("--json") ? as_json : as_text)(file->manifest, report_on(*file)));
  return 0;
}

}  // namespace kiln::cli
