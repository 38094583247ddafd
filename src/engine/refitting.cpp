#include "engine/refitting.h"

#include "engine/json.h"
#include "ir/rewrite.h"

namespace kiln {
namespace {

constexpr size_t kMostListed = 10;
constexpr std::string_view kParallel = "module.", kCompiled = "_orig_mod.";

using Names = std::vector<std::string>;
using NameSet = std::unordered_set<std::string>;

// torch.compile may have wrapped any submodule.
std::string uncompiled(std::string name) {
  name.insert(0, ".");
  const std::string part = fmt::format(".{}", kCompiled);
  for (size_t at = name.find(part); at != name.npos; at = name.find(part))
    name.erase(at, kCompiled.size());
  return name.substr(1);
}

// The names as they are, and then without each layer of DataParallel that all of them have.
std::vector<Names> unwrappings(const Names& names) {
  std::vector<Names> all{mapped(names, uncompiled)};
  auto is_wrapped = [](const std::string& name) { return name.starts_with(kParallel); };
  while (!names.empty() && std::ranges::all_of(all.back(), is_wrapped))
    all.push_back(mapped(all.back(), [](auto& name) { return name.substr(kParallel.size()); }));
  return all;
}

DType dtype_in(const Json& name) {
  for (DType type : kAllDTypes)
    if (name == long_name(type)) return type;
  fail<InputError>("there is no dtype {:.40}", text_of(name));
}

Coding coding_in(const Json& json) {
  Coding coding{.weight = json.at("weight"),
                .shape = counts_in(json.at("shape"), kMaxSize),
                .source = dtype_in(json.at("source")),
                .dtype = dtype_in(json.at("dtype")),
                .is_transposed = json.at("is_transposed"),
                .group = count_in(json.at("group"), kMaxSize),
                .smoothed = json.at("smoothed"),
                .tied = json.at("tied"),
                .means = json.at("means"),
                .is_stack = json.value("is_stack", false)};
  coding.validate();
  return coding;
}

Dependent dependent_in(const Json& json) {
  using enum Dependent::Kind;
  const std::map<std::string, Dependent::Kind> kinds{
      {"table", table}, {"alias", alias}, {"part", part}};
  const auto kind = kinds.find(json.at("kind"));
  if (kind == kinds.end())
    fail<InputError>("there is no kind of dependent {:.40}", text_of(json.at("kind")));
  return {json.at("name"), json.at("weight"), kind->second, dtype_in(json.at("dtype")),
          json.at("digest")};
}

[[noreturn]] void refuse_change(const Dependent& dependent) {
  const std::string &weight = dependent.weight, &name = dependent.name;
  if (dependent.kind == Dependent::Kind::alias)
    fail<InputError>(
        "weight '{}' shares memory with '{}' in the model, but the engine holds the two apart. "
        "Give both",
        weight, name);
  if (dependent.kind == Dependent::Kind::part)
    fail<InputError>(
        "weight '{}' was quantized by another tool, into tensors such as '{}'. Quantize the new "
        "one in the same way",
        weight, name);
  fail<InputError>(
      "the engine never reads weight '{0}', but reads '{1}', which the model may have made from "
      "it.\n  Give that too, or compile the model before a call has cached it. If '{0}' is only "
      "unused, leave it out of the refit.",
      weight, name);
}

// The digest of each dependent's weight after the refit. Refuses to leave a dependent out of date.
std::vector<uint64_t> new_digests(const std::vector<Dependent>& dependents, const NameSet& given,
                                  RefitTensors& tensors) {
  std::map<std::string, uint64_t> by_weight;
  return mapped(dependents, [&](const Dependent& each) {
    if (!given.contains(each.weight)) return each.digest;
    if (each.kind == Dependent::Kind::part) refuse_change(each);
    if (!by_weight.contains(each.weight))
      by_weight[each.weight] = tensors.digest(each.weight, each.dtype);
    const uint64_t now = by_weight[each.weight];
    if (now != each.digest && !given.contains(each.name)) refuse_change(each);
    return now;
  });
}

// Checks the new values that go to each slot, and that all that go to one slot are equal.
class SlotClaims {
 public:
  explicit SlotClaims(RefitTensors& tensors) : tensors_(tensors) {}

  // Gives whether `name` is the first for this slot.
  bool claim(int64_t slot, const std::string& name) {
    tensors_.check(name, slot);
    const auto [first, is_first] = first_names_.try_emplace(slot, name);
    if (!is_first && !tensors_.are_equal(first->second, name, slot))
      fail<InputError>(
          "weights '{}' and '{}' are one tensor in the model, but their new values differ",
          first->second, name);
    return is_first;
  }

 private:
  RefitTensors& tensors_;
  std::unordered_map<int64_t, std::string> first_names_;
};

// Quantizes the new values of weights that are held quantized. Gives the names of the results.
Names quantize_given(const std::vector<Coding>& codings, const NameSet& given,
                     RefitTensors& tensors) {
  Names parts;
  SlotClaims claims(tensors);
  for (size_t k = 0; k < codings.size(); k++) {
    Names names = joined({codings[k].weight}, codings[k].tied);
    std::erase_if(names, [&](const std::string& name) { return !given.contains(name); });
    if (names.empty()) continue;
    for (const std::string& name : names) claims.claim(tensors.slot_of_coding(k), name);
    tensors.quantize(names[0], k);
    parts = joined(std::move(parts), codings[k].parts());
  }
  return parts;
}

}  // namespace

RefitPlan plan_refit(const RefitRules& rules, const Names& names, RefitTensors& tensors) {
  const NameSet given(names.begin(), names.end());
  RefitPlan plan{.digests = new_digests(rules.dependents, given, tensors)};
  Names parts = quantize_given(rules.codings, given, tensors);
  std::erase_if(parts, [&](const std::string& name) { return given.contains(name); });
  SlotClaims claims(tensors);
  for (const std::string& name : joined(names, parts))
    for (int64_t slot : tensors.slots_named(name))
      if (claims.claim(slot, name)) plan.writes.emplace_back(slot, name);
  return plan;
}

RefitRules RefitRules::parse(const std::string& text) {
  RefitRules rules;
  read_json(text, "its rules for a refit", [&](const Json& json) {
    rules.codings = mapped(json.value("codings", Json::array_t()), coding_in);
    rules.dependents = mapped(json.value("dependents", Json::array_t()), dependent_in);
  });
  return rules;
}

void require_castable(const std::string& name, DType given, DType held) {
  auto is_plain_float = [](DType type) { return is_float(type) && !is_float8(type); };
  // Checkpoints hold masks and positions in all dtypes.
  const bool is_mask_or_position = given == DType::b8 || held == DType::b8 || held == DType::i64;
  if (given == held || is_mask_or_position || (is_plain_float(given) && is_plain_float(held)) ||
      (is_integer(given) && is_integer(held)))
    return;
  fail<InputError>(
      "weight '{}' has dtype {}, but the model's has {}. Quantized values mean nothing without "
      "their scales, so they are not cast",
      name, long_name(given), long_name(held));
}

Names resolve_names(const Names& given, const Names& known) {
  const NameSet exact(known.begin(), known.end());
  if (std::ranges::all_of(given, [&](auto& name) { return exact.contains(name); })) return given;

  std::unordered_map<std::string, std::string> by_plain_name;
  for (const std::string& name : known) by_plain_name[uncompiled(name)] = name;
  Names fewest_unknown = given;
  for (const Names& asked : unwrappings(given)) {
    for (std::string prefix; prefix.size() <= 2 * kParallel.size(); prefix += kParallel) {
      Names found, unknown;
      for (size_t k = 0; k < given.size(); k++) {
        const auto match = by_plain_name.find(prefix + asked[k]);
        match == by_plain_name.end() ? unknown.push_back(given[k]) : found.push_back(match->second);
      }
      if (unknown.empty()) return found;
      if (unknown.size() < fewest_unknown.size()) fewest_unknown = std::move(unknown);
    }
  }
  const size_t listed = std::min(fewest_unknown.size(), kMostListed);
  fail<InputError>("the compiled model has no weight named '{}'{}",
                   fmt::join(std::span(fewest_unknown).first(listed), "', '"),
                   listed < fewest_unknown.size() ? ", ..." : "");
}

Ints indexing_weights(const Graph& graph) {
  std::set<int64_t> positions;
  for (const auto& program : graph.later_programs)
    for (int64_t k : indexing_weights(*program)) positions.insert(k);
  const std::vector<bool> is_constant = depends_only_on_weights(graph);
  std::vector<bool> indexes(graph.nodes.size());
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    const Node& node = *graph.nodes[id];
    for (Value x : node.in) {
      const bool is_position =
          (node.op == Op::gather || node.op == Op::scatter) && contains(node.positions(), x);
      const bool may_index_in_body = !node.bodies.empty() && is_integer(x->dtype);
      if (indexes[id] || ((is_position || may_index_in_body) && is_constant[x->id]))
        indexes[x->id] = true;
    }
  }
  for (int64_t k = 0; k < std::ssize(graph.weights); k++)
    if (indexes[graph.weights[k]->id]) positions.insert(k);
  return {positions.begin(), positions.end()};
}

}  // namespace kiln
