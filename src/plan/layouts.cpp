// A value is laid out like the largest tensor that it is computed from, so the order that an anchor
// writes (channels last, for a convolution) carries through the loops that follow it.
#include <ranges>

#include "ir/alignment.h"
#include "plan/planner.h"

namespace kiln::planning {
namespace {

Expr dense_address(const Shape& shape, const Ints& order) {
  return dot(axes_of(shape), dense_strides(shape, order));
}

int64_t stride_along(Expr address, Expr variable) {
  if (!variable.atom()) return 0;
  return std::abs(substitute(address, {{variable, 1}}).hint() - address.hint());
}

}  // namespace

// Kernels without TMA then copy 8 bytes at a time. That costs less than a padded copy only if there
// are many rows and few columns.
bool takes_pitched_rows(const Node& matmul) {
  constexpr int64_t kManyElements = 1 << 20, kFewColumns = 1024;
  if (matmul.op != Op::matmul) return false;
  Value x = matmul.operand(Role::x), w = matmul.operand(Role::w);
  return is_half(x->dtype) && w->dtype == x->dtype && x->shape[0] == 1 && x->shape[2].constant() &&
         x->shape[2] % 8 == 4 && numel(x->shape).hint() >= kManyElements &&
         w->shape[1].hint() <= kFewColumns;
}

Ints sort_by_stride(Expr address, const Shape& shape, Ints axes) {
  const Index variables = axes_of(shape);
  // An axis along which the address stays put keeps its place after the axis before it.
  Ints strides(shape.size());
  int64_t previous = kInfinite;
  for (int64_t axis : axes) {
    const int64_t stride = stride_along(address, variables[axis]);
    previous = strides[axis] = stride ? stride : previous;
  }
  std::ranges::stable_sort(axes, std::greater<>(), [&](int64_t axis) { return strides[axis]; });
  return axes;
}

Layouts::Layouts(const Graph& graph, const Grouping& grouping)
    : grouping_(grouping), places_(graph.nodes.size()) {
  find_pitched(graph);
  // A concat takes its order from its parts, and only then can they move into it.
  assign(graph);
  find_homes(graph);
  if (!homes_.empty()) assign(graph);
}

void Layouts::assign(const Graph& graph) {
  buffers.clear();
  alias_.assign(graph.nodes.size(), false);
  footprint_.assign(graph.nodes.size(), 0);
  std::unordered_map<Value, int> shared;  // The buffers of concats.
  std::unordered_map<Value, Buffer> outside;
  for (int k = 0; Value x : graph.inputs) outside[x] = {Storage::input, {}, {}, k++};
  for (int k = 0; Value x : graph.weights) outside[x] = {Storage::weight, {}, {}, k++};
  for (int k = 0; const Output& output : graph.outputs) {
    if (!output.is_size) outside[output.value] = {Storage::output, {}, {}, k};
    k++;
  }
  std::unordered_map<Value, Value> updated;
  for (const Update& update : graph.updates) updated[update.value] = update.input;

  for (const auto& node : graph.nodes) {
    if (node->op != Op::copy || !node->axes.empty()) continue;
    copy_of_.emplace(node->in[0]->op == Op::view ? node->in[0]->in[0] : node->in[0], node.get());
  }

  for (const auto& node : graph.nodes) {
    Value x = node.get();
    for (Value v : x->in) footprint_[x->id] = std::max(footprint_[x->id], footprint_[v->id]);
    if (!grouping_.in_memory[x->id] || needs_host(x->op)) continue;
    if (x->op == Op::seed) outside[x] = {Storage::input, {}, {}, kSeed};
    if (auto found = updated.find(x); found != updated.end()) {
      places_[x->id] = place(found->second);
    } else if (homes_.contains(x)) {
      const auto [concat, address] = homes_.at(x);
      if (!shared.contains(concat)) shared[concat] = add_buffer(concat, Storage::arena, kNone);
      places_[x->id] = {shared[concat], address};
    } else if (x->op == Op::result && x->in[0]->op == Op::loop) {
      places_[x->id] = place(x->in[0]->in[x->axes[0]]);
    } else if (x->op != Op::copy || !try_alias(x)) {
      const Buffer kind = outside.contains(x) ? outside[x] : Buffer{};
      places_[x->id] = add_place(x, kind.storage, kind.position);
    }
    // Of two equal tensors, an activation sets the order rather than an input or a weight.
    footprint_[x->id] = static_cast<double>(numel(x->shape).hint()) * (x->in.empty() ? 0.99 : 1);
  }
}

// If what the matmul's operand is a view of has the pitch too, the operand needs no copy.
void Layouts::find_pitched(const Graph& graph) {
  for (const auto& node : graph.nodes) {
    if (!takes_pitched_rows(*node)) continue;
    for (Role role : {Role::x, Role::w}) {
      Value x = node->operand(role);
      const Expr depth = x->shape.back();
      for (; x->op == Op::view || (x->op == Op::copy && x->name.empty()); x = x->in[0])
        if (x->op == Op::copy) pitched_[x] = depth;
      const bool is_computed = x->op == Op::map || x->op == Op::cast || has_epilogue(x->op);
      if (is_computed && x->rank() > 0) pitched_[x] = depth;
    }
  }
}

// Goes backwards, so that a concat inside another has its place before its parts do.
void Layouts::find_homes(const Graph& graph) {
  Values concats;
  std::unordered_map<Value, Values> starting_with;
  for (int count = 0; const auto& node : graph.nodes) {
    host_steps_.push_back(count += needs_host(node->op));
    if (node->op != Op::concat || !grouping_.in_memory[node->id] || grouping_.constant[node->id])
      continue;
    concats.push_back(node.get());
    starting_with[node->in[0]].push_back(node.get());
  }
  for (Value concat : concats | std::views::reverse) {
    homes_.try_emplace(concat, concat, place(concat).address);
    const int64_t axis = concat->axes[0];
    Expr start = 0;
    auto shifted = [&](Index index) {
      index[axis] = index[axis] + start;
      return index;
    };
    for (auto part = concat->in.begin(); part != concat->in.end(); ++part) {
      // Dense blocks join the same features again and again, each time with one more.
      for (Value shorter : starting_with[*part])
        if (shorter->axes == concat->axes && std::ssize(shorter->in) <= concat->in.end() - part &&
            std::equal(shorter->in.begin(), shorter->in.end(), part))
          offer_home(shorter, concat, shifted(axes_of(shorter->shape)));
      Value x = *part;
      std::optional<Index> element = axes_of(x->shape);
      if (x->op == Op::view && numel(x->shape) == numel(x->in[0]->shape)) {
        const Shape& source = x->in[0]->shape;
        element = invert(flatten(x->index, source), x->shape, flatten(axes_of(source), source));
        x = x->in[0];
      }
      if (element) offer_home(x, concat, shifted(*element));
      start = start + (*part)->shape[axis];
    }
  }
}

// Puts x at `element` of the concat, if it can be read there as fast as from its own buffer.
void Layouts::offer_home(Value x, Value concat, const Index& element) {
  constexpr int64_t kSector = 32;
  const bool can_move = x->op == Op::map || x->op == Op::cast || x->op == Op::concat ||
                        x->op == Op::gather || x->op == Op::reduce || has_epilogue(x->op) ||
                        x->op == Op::attention;
  if (!can_move || !grouping_.in_memory[x->id] || grouping_.constant[x->id] || homes_.contains(x))
    return;
  const Home& outer = homes_.at(concat);
  // The concat's size may be one that the host has yet to read.
  if (host_steps_[x->id] != host_steps_[outer.concat->id]) return;
  const Expr address = at(outer.address, concat->shape, element);
  const auto affine = as_affine(address, axes_of(x->shape));
  if (!affine) return;
  Ints axes = sequence(0, x->rank());
  std::erase_if(axes, [&](int64_t k) { return x->shape[k] == 1; });
  const Ints order = sort_by_stride(place(x).address, x->shape, axes);
  if (axes.empty() || order != sort_by_stride(address, x->shape, axes)) return;
  Operand moved{0, x->dtype, {}, {}, affine->offset};
  for (int64_t k : order) {
    moved.shape.push_back(x->shape[k]);
    moved.strides.push_back(affine->strides[k]);
  }
  if (moved.strides.back() == 1 && moved.has_aligned_rows() &&
      moved.shape.back().hint() * byte_size(x->dtype) >= kSector)
    homes_.emplace(x, Home{outer.concat, address});
}

bool Layouts::is_in_place(const Group& group) const {
  if (group.target->op != Op::concat) return alias_[group.target->id];
  const auto from = locate(group.value, axes_of(group.value->shape));
  const auto to = locate(group.target, group.destination);
  return from && from->buffer == to->buffer && from->address == to->address;
}

int Layouts::add_buffer(Value x, Storage storage, int position) {
  buffers.push_back({storage, x->dtype, numel(x->shape), position});
  return static_cast<int>(buffers.size()) - 1;
}

// Gives x a buffer of its own.
Place Layouts::add_place(Value x, Storage storage, int position) {
  const int buffer = add_buffer(x, storage, position);
  const Ints order = order_for(x);
  Shape room = x->shape;
  if (const auto row = pitched_.find(x); row != pitched_.end()) {
    Expr& innermost = order.empty() ? room.back() : room[order.back()];
    if (innermost == row->second) innermost = aligned_length(innermost.hint());
    buffers[buffer].elements = numel(room);
  }
  return {buffer, dot(axes_of(x->shape), dense_strides(room, order))};
}

// The order of x's axes in memory, outermost first. Empty means row-major.
Ints Layouts::order_for(Value x) const {
  if (x->op == Op::input || x->op == Op::weight || x->op == Op::copy) return x->axes;
  // These two lie as they are read next. For attention that is mostly with the heads side by side.
  const auto wanted =
      x->op == Op::attention || x->op == Op::concat ? address_in_copy(x) : std::nullopt;
  if (x->op == Op::attention)
    return joined(wanted ? sort_by_stride(*wanted, x->shape, {0, 2, 1}) : Ints{0, 2, 1}, {3});
  if (is_anchor(x->op)) return {};
  const Ints all = sequence(0, x->rank());
  const auto address = wanted ? wanted : main_address(x, axes_of(x->shape), true);
  return address ? sort_by_stride(*address, x->shape, all) : all;
}

// Where x's elements would lie in the operand that is made of them, if there is one.
std::optional<Expr> Layouts::address_in_copy(Value x) const {
  const auto copy = copy_of_.find(x);
  if (copy == copy_of_.end()) return std::nullopt;
  Value view = copy->second->in[0];
  const Expr own = flatten(axes_of(x->shape), x->shape);
  if (view == x) return own;
  if (numel(view->shape) != numel(x->shape)) return std::nullopt;
  const auto element = invert(flatten(view->index, x->shape), view->shape, own);
  return element ? std::optional(flatten(*element, view->shape)) : std::nullopt;
}

// Lets a copy share its source's memory, if kernels can read it there as it lies.
bool Layouts::try_alias(Value copy) {
  if (!copy->name.empty() || !copy->axes.empty()) return false;
  const Index axes = axes_of(copy->shape);
  const auto source = locate(copy->in[0], axes);
  const auto affine = source ? as_affine(source->address, axes) : std::nullopt;
  if (!affine) return false;
  if (copy->exact && source->address != dense_address(copy->shape, {})) return false;
  if (copy->rank() && copy->shape.back() != 1 && affine->strides.back() != 1) return false;
  for (int axis = 0; axis < copy->rank(); axis++)
    if (affine->strides[axis] == 0 ? copy->shape[axis] != 1
                                   : !provably_le(0, affine->strides[axis]))
      return false;
  const Operand as_is{0, copy->dtype, copy->shape, affine->strides, affine->offset};
  const Operand copied{0, copy->dtype, copy->shape, dense_strides(copy->shape), 0};
  if ((copied.has_aligned_rows() || pitched_.contains(copy)) && !as_is.has_aligned_rows())
    return false;
  places_[copy->id] = *source;
  alias_[copy->id] = true;
  return true;
}

std::optional<Place> Layouts::locate(Value x, const Index& index) const {
  if (grouping_.in_memory[x->id])
    return Place{place(x).buffer, at(place(x).address, x->shape, index)};
  if (x->op != Op::view) return std::nullopt;
  return locate(x->in[0], at(x->index, x->shape, index));
}

// The address that x[index] reads in its largest stored source. With `computed`, x itself does not
// count as stored.
std::optional<Expr> Layouts::main_address(Value x, const Index& index, bool computed) const {
  if (!computed && grouping_.in_memory[x->id]) return locate(x, index)->address;
  if (x->in.empty()) return std::nullopt;
  if (x->op == Op::view || x->op == Op::pad || x->op == Op::gather) {
    Index source = at(x->index, x->shape, index);
    if (x->op == Op::gather) {
      // Neighbouring positions tend to be near each other, so a gathered axis counts as walked.
      const bool same_axes = x->in[0]->rank() == x->rank();
      for (int64_t axis : x->axes) source[axis] = same_axes ? index[axis] : 0;
    }
    return main_address(x->in[0], source, false);
  }
  if (x->op == Op::scatter) return main_address(x->in[0], index, false);
  Value largest = *std::ranges::max_element(x->in, {}, [&](Value v) { return footprint_[v->id]; });
  return main_address(largest, index, false);
}

Ints Layouts::reading_order(Value x, Ints axes) const {
  if (axes.size() < 2) return axes;
  const auto address = main_address(x, axes_of(x->shape), false);
  return address ? sort_by_stride(*address, x->shape, std::move(axes)) : axes;
}

}  // namespace kiln::planning
