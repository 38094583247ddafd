// The passes and the index algebra, for tests and for looking at what they do.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "ir/text.h"
#include "plan/backend.h"
#include "plan/verify_memory.h"

namespace kiln::bindings {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::string optimize_text(const std::string& text, bool fused_attention,
                          const std::optional<std::string>& lower_precision, int64_t parallelism,
                          const std::function<void(std::string, std::string)>& dump) {
  PassOptions options{.parallelism = parallelism};
  if (fused_attention) options.fuses_attention = has_attention_kernel;
  for (DType type : {DType::f16, DType::bf16})
    if (lower_precision == short_name(type)) options.lower_precision = type;
  if (lower_precision && !options.lower_precision)
    fail<InputError>("lower_precision is '{}', but must be 'f16' or 'bf16'", *lower_precision);
  if (dump)
    options.dump = [&](std::string_view pass, const Graph& g) {
      dump(std::string(pass), print(g));
    };
  return print(optimize(parse(text), options), true);
}

Plan plan_of(const std::string& text, int64_t parallelism) {
  return make_plan(
      optimize(parse(text), {.fuses_attention = has_attention_kernel, .parallelism = parallelism}));
}

void verify_layout(const std::string& text, const Ints& offsets, int64_t arena_bytes,
                   int64_t parallelism) {
  const Plan plan = plan_of(text, parallelism);
  if (offsets.size() != plan.buffers.size())
    fail<InputError>("{} offsets came for {} buffers", offsets.size(), plan.buffers.size());
  for (Stage stage : stages_of(plan.run))
    verify_memory(plan.run, plan.buffers, stage, hinted_sizes(plan.run), {offsets, arena_bytes});
}

nb::dict plan_text(const std::string& text, int64_t parallelism) {
  const Plan plan = plan_of(text, parallelism);
  const Sizes sizes = hinted_sizes(plan.run);
  Arena arena(plan.run, plan.buffers);
  for (Stage stage : stages_of(plan.run)) arena.place(stage, sizes);
  nb::list steps;
  std::set<int> constants;
  for (const Step& step : plan.run) {
    nb::dict entry;
    entry["title"] = step.title();
    entry["text"] = step.text();
    entry["overtakes"] = step.overtakes;
    entry["buffers"] = mapped(step.slots, std::mem_fn(&Access::buffer));
    steps.append(entry);
    for (const Access& slot : step.slots) constants.insert(slot.buffer);
  }
  auto bytes_in = [&](Storage storage) {
    int64_t sum = 0;
    for (int k : constants)
      if (plan.buffers[k].storage == storage) sum += bytes_of(plan.buffers[k], {});
    return sum;
  };
  nb::dict result;
  result["steps"] = steps;
  result["arena_bytes"] = arena.bytes();
  result["offsets"] = mapped(sequence(0, std::ssize(plan.buffers)),
                             [&](int64_t k) { return arena.offset(static_cast<int>(k)); });
  result["weight_bytes"] = bytes_in(Storage::weight);
  result["prepared_bytes"] = bytes_in(Storage::prepared);
  return result;
}

// The index node that is the only output of `graph`.
const Node& index_output(const Graph& graph) {
  if (graph.outputs.size() != 1 || graph.outputs[0].value->op != Op::index)
    fail<InputError>("the graph's only output must be an index node");
  return *graph.outputs[0].value;
}

std::pair<int64_t, int64_t> range_of_index(const std::string& text) {
  Range range = index_output(parse(text)).index[0].range();
  return {range.min, range.max};
}

std::optional<std::vector<std::string>> invert_index(const std::string& text) {
  Graph graph = parse(text);
  const Node& node = index_output(graph);
  auto element = invert(node.index[0], node.shape, Expr::variable(0, numel(node.shape)));
  if (!element) return std::nullopt;
  return mapped(*element, [](Expr e) { return e.text(); });
}

}  // namespace

void bind_passes(nb::module_& m) {
  nb::module_ text = m.def_submodule("text", "Works on graphs in their text form.");
  text.def(
      "canonical", [](const std::string& graph) { return print(parse(graph), true); }, "graph"_a,
      "Parses a graph and prints it again.");
  text.def("optimize", &optimize_text, "graph"_a, nb::kw_only(), "fused_attention"_a = true,
           "lower_precision"_a = nb::none(), "parallelism"_a = 1, "dump"_a = nb::none(),
           "Runs the passes. `dump` is called with each one's name and result.");
  text.def("plan", &plan_text, "graph"_a, nb::kw_only(), "parallelism"_a = 132,
           "The steps of a call and the memory that they use, at the hinted sizes.");
  text.def(
      "verify_memory", &verify_layout, "graph"_a, "offsets"_a, "arena_bytes"_a, nb::kw_only(),
      "parallelism"_a = 132,
      "Raises InternalError unless the steps of `plan` could run with their buffers at `offsets`.");
  text.def("range_of_index", &range_of_index, "graph"_a, "Bounds the graph's one output.");
  text.def("invert_index", &invert_index, "graph"_a,
           "The element at which the graph's one output has the value i0, if there is always one.");
}

}  // namespace kiln::bindings
