// Moves dequantization into matmuls and convolutions, however the model spells it. For quantized
// values xq and wq with scales s and t:
//   (xq * s) (wq * t)^T  ->  (xq wq^T) * s t
//   x (wq * t)^T         ->  a matmul that reads wq, and dequantizes it in registers
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// (values - zero) * scale + offset. All have one shape. The last three are float32, or null.
struct Quantized {
  Value values, zero = nullptr, scale = nullptr, offset = nullptr;
};

class Fuser {
 public:
  Fuser(Builder& b, const PassOptions& options) : b_(b), options_(options) {}

  // The contraction c on quantized operands, or null. With `w_is_fixed`, w is known at load.
  Value fused(Value c, bool w_is_fixed) {
    if (is_quantized(c->operand(Role::x)->dtype))
      return is_float(c->dtype) ? product(*c, {c->operand(Role::x), c->operand(Role::w)},
                                          c->operand(Role::bias), c->operand(Role::scale))
                                : nullptr;
    if (compute_type(c->dtype) != DType::f32 || c->operand(Role::scale) || dequantizes(c))
      return nullptr;
    const auto x = as_quantized(c->operand(Role::x)), w = as_quantized(c->operand(Role::w));
    if (!w) return nullptr;
    if (Value both = x ? fuse_both(c, *x, *w) : nullptr) return both;
    if (!w_is_fixed || c->op != Op::matmul) return nullptr;
    if (c->shape[0] == 1) return fuse_weights(c, *w);
    return varies_along(w->values, 0) ? fuse_stack(c) : nullptr;
  }

  // The same for a grouped matmul whose weights are known at load. All its matrices count as one.
  Value fused_grouped(Value c) {
    const Shape& stack = c->operand(Role::w)->shape;
    auto w = as_quantized(c->operand(Role::w));
    if (!w || !is_quantized(w->values->dtype) || stack.size() != 3 || stack[2] % 32 != 0)
      return nullptr;
    for (Value* v : {&w->values, &w->zero, &w->scale, &w->offset})
      if (*v) *v = b_.reshape(*v, {1, stack[0] * stack[1], stack[2]});
    Value group_scales = group_scales_of(*w, c->operand(Role::x)->dtype);
    if (!group_scales) return nullptr;
    Value nibbles = packed_nibbles(w->values), values = nibbles ? nibbles : w->values;
    Node node = *c;
    node.set_operand(Role::w, b_.reshape(values, {stack[0], stack[1], values->shape[2]}));
    node.set_operand(Role::group_scales, group_scales);
    return b_.add_node(std::move(node));
  }

 private:
  Value apply(Fn fn, Value a, Value b) { return simplified(b_, b_.map(fn, {a, b})); }
  Value times(Value a, Value b) { return a && b ? apply(Fn::mul, a, b) : a ? a : b; }

  // x as float32. The cast goes below its views, which show along which axes it varies.
  Value as_float(Value x) {
    if (x->op == Op::view) return b_.view(as_float(x->in[0]), x->shape, x->index);
    if (only_changes_storage(x) && x->dtype == DType::f32)
      return x->in[0]->op == Op::view ? as_float(x->in[0]) : x;
    return simplified(b_, b_.cast(x, DType::f32));
  }

  // Recognizes x as a dequantization that is at most `reach` nodes deep.
  std::optional<Quantized> as_quantized(Value x, int reach = 12) {
    if (reach == 0 || x->in.empty() || x->quantizes()) return std::nullopt;
    Value from = x->in[0];
    if (x->op == Op::cast && byte_size(from->dtype) == 1 && from->dtype != DType::b8)
      return byte_size(x->dtype) > 1 ? std::optional(as_signed(from)) : std::nullopt;
    if (x->op == Op::cast)
      return is_float(x->dtype) || (is_integer(from->dtype) && x->dtype > from->dtype)
                 ? as_quantized(from, reach - 1)
                 : std::nullopt;
    if (x->op != Op::view && (x->op != Op::map || x->fn < Fn::add || x->fn > Fn::div))
      return std::nullopt;
    auto c = as_quantized(from, reach - 1);
    if (x->op == Op::view) {
      if (c)
        for (Value* v : {&c->values, &c->zero, &c->scale, &c->offset})
          if (*v) *v = b_.view(*v, x->shape, x->index);
      return c;
    }
    Value other = x->in[1];
    if (!c && x->is(Fn::mul)) c = as_quantized(std::exchange(other, from), reach - 1);
    if (!c || c->offset || (!is_float(x->dtype) && !x->is(Fn::sub))) return std::nullopt;
    other = as_float(other);
    if (x->is(Fn::sub) && c->scale) return std::nullopt;
    if (x->is(Fn::sub)) c->zero = c->zero ? apply(Fn::add, c->zero, other) : other;
    if (x->is(Fn::add)) c->offset = other;
    if (x->is(Fn::mul)) c->scale = times(c->scale, other);
    if (x->is(Fn::div))
      c->scale = apply(Fn::div, c->scale ? c->scale : b_.constant(1, DType::f32), other);
    if (c->zero && holds(c->zero, 0)) c->zero = nullptr;
    return c;
  }

  // Tensor cores take i8, so u8 becomes i8 with a zero point of -128.
  Quantized as_signed(Value values) {
    if (values->dtype != DType::u8) return {values};
    Value moved = below_views(values, [&](Value x) {
      return b_.cast(b_.map(Fn::bit_xor, {x, b_.constant(128, DType::u8)}), DType::i8);
    });
    return {moved, b_.constant(-128, DType::f32, values->shape)};
  }

  Value below_views(Value x, const std::function<Value(Value)>& f) {
    return x->op == Op::view ? b_.view(f(x->in[0]), x->shape, x->index) : f(x);
  }

  static bool varies_only_along(Value x, const Ints& axes) {
    return !x || std::ranges::none_of(sequence(0, x->rank()), [&](int64_t axis) {
      return !contains(axes, axis) && varies_along(x, axis);
    });
  }

  // x, which varies at most along `axis`, for each of the contraction's columns.
  Value by_column(Value c, Value x, int axis = -1) {
    if (!x) return nullptr;
    const Shape columns{c->shape.back()};
    Index index(x->rank());
    if (axis >= 0) index[axis] = axes_of(columns)[0];
    return b_.view(x, columns, index);
  }

  // Multiplies two quantized operands. Those that tensor cores do not take become 16-bit floats,
  // which hold them exactly.
  Value product(Node model, Values values, Value bias, Value scale) {
    const DType type = values[0]->dtype;
    const bool is_stem =
        model.op == Op::conv && model.window.groups == 1 && provably_le(values[0]->shape.back(), 4);
    model.tf32 = false;
    if (type != values[1]->dtype || !is_quantized(type) || is_stem ||
        (type == DType::e4m3 && !options_.multiplies_fp8)) {
      const DType half = is_half(model.dtype) ? model.dtype : DType::f16;
      for (Value& x : values) x = below_views(x, [&](Value v) { return b_.cast(v, half); });
    }
    return contraction_like(b_, model, model.shape, {values[0], values[1], bias, scale});
  }

  // Makes the conv's padding explicit, since a real 0 is the zero point among quantized values.
  void pad_with(Scalar zero, Node& conv, Value& values) {
    Shape shape = values->shape;
    Window& window = conv.window;
    for (size_t k = 0; k < window.stride.size(); k++)
      shape[k + 1] = (conv.shape[k + 1] - 1) * window.stride[k] +
                     (conv.operand(Role::w)->shape[k + 1] - 1) * window.dilation[k] + 1;
    Index index = axes_of(shape);
    for (size_t k = 0; k < window.stride.size(); k++)
      index[k + 1] = index[k + 1] - std::exchange(window.padding[k], 0);
    values = b_.pad(values, shape, index, zero);
  }

  // Both operands are quantized. Null unless their scales can be applied to the sums.
  Value fuse_both(Value c, Quantized x, const Quantized& w) {
    const bool convolves = c->op == Op::conv;
    const int column = convolves ? 0 : 1;
    const Ints rows = convolves ? Ints{0} : Ints{0, 1};
    if (x.offset || w.offset || w.zero || !varies_only_along(w.scale, {column}) ||
        !varies_only_along(x.scale, rows) || !provably_le(1, depth_of(c->op, w.values->shape)))
      return nullptr;
    Node model = *c;
    // A model that another tool quantized should give eager's answers, which have float32 sums.
    Value maker = look_through(whole(x.values)).source;
    model.full_precision = x.values->dtype == DType::e4m3 && !(maker->quantizes() && !maker->exact);
    model.sparse = false;
    const bool is_uniform = varies_only_along(x.scale, {}) &&
                            (!x.scale || x.scale->op == Op::constant ||
                             provably_le(1, numel(look_through(whole(x.scale)).source->shape)));
    Value scale =
        times(by_column(c, w.scale, column), is_uniform ? by_column(c, x.scale) : nullptr);
    Value bias = is_uniform ? c->operand(Role::bias) : nullptr;
    if (x.zero) {
      const auto zero = constant_of(x.zero);
      if (!zero || zero->to(x.values->dtype).real() != zero->real() ||
          (!convolves && c->shape[0] != 1))
        return nullptr;
      if (convolves) pad_with(*zero, model, x.values);
      Value sums =
          b_.reduce(Fn::add, b_.cast(w.values, DType::f32), sequence(column + 1, c->rank()));
      Value shift =
          times(times(by_column(c, sums, column), b_.constant(-zero->real(), DType::f32)), scale);
      bias = bias ? b_.add(bias, shift) : shift;
    }
    if (is_uniform) return product(model, {x.values, w.values}, bias, scale);

    model.dtype = DType::f32;
    Index row(c->rank());
    for (int64_t axis : rows) row[axis] = axes_of(c->shape)[axis];
    Value y =
        b_.mul(product(model, {x.values, w.values}, bias, scale), b_.view(x.scale, c->shape, row));
    return b_.narrow(c->operand(Role::bias) ? b_.add(y, c->operand(Role::bias)) : y, c->dtype);
  }

  // If these i8 are 4-bit values that the model unpacks, gives them packed, two to a byte. Or null.
  Value packed_nibbles(Value values) {
    const Shape& shape = values->shape;
    Element e = look_through(whole(values));
    if (values->dtype != DType::i8 || shape[2] % 2 != 0 || !e.source->is(Fn::shr) ||
        !holds(e.source->in[1], 4))
      return nullptr;
    const Shape halved{1, shape[1], shape[2] / 2};
    const Index i = axes_of(halved);
    auto half = [&](Element element, int which) {
      element.index = at(element.index, shape, {0, i[1], i[2] * 2 + which});
      return element;
    };
    auto read = [&](const Element& element) {
      return b_.view(element.source, halved, element.index);
    };
    // Bytes that hold them in our order already are read as they lie.
    if (const Element raised = look_through(operand(e, 0)); raised.source->is(Fn::shl)) {
      Element bytes = look_through(operand(raised, 0)), count = look_through(operand(raised, 1));
      if (bytes.source->op == Op::cast && count.source->op == Op::cast) {
        bytes = look_through(operand(bytes, 0));
        count = operand(count, 0);
        if (bytes.source->dtype == DType::u8 && half(bytes, 0) == half(bytes, 1) &&
            holds(read(half(count, 0)), 4) && holds(read(half(count, 1)), 0))
          return read(half(bytes, 0));
      }
    }
    auto bits = [&](int which) { return b_.cast(read(half(e, which)), DType::u8); };
    return b_.map(Fn::bit_or, {b_.map(Fn::bit_and, {bits(0), b_.constant(15, DType::u8)}),
                               b_.map(Fn::shl, {bits(1), b_.constant(4, DType::u8)})});
  }

  // The operand `group_scales`, or null if the factors do not stay the same over long runs.
  Value group_scales_of(const Quantized& w, DType dtype) {
    // A small float32 scale would lose its digits in float16.
    if (dtype == DType::f16 && w.scale && look_through(whole(w.scale)).source->dtype != dtype)
      return nullptr;
    const Shape& shape = w.values->shape;
    const int64_t depth = shape[2].hint();
    Value scale = w.scale ? w.scale : b_.constant(1, DType::f32, shape);
    for (int64_t size : Ints{depth, 1024, 512, 256, 128, 64, 32}) {
      if (depth % size != 0) continue;
      auto runs = [&](Value x) { return b_.reshape(x, {shape[1], depth / size, size}); };
      auto is_even = [&](Value x) { return !x || !varies_along(runs(x), 2); };
      if (!is_even(scale) || !is_even(w.zero) || !is_even(w.offset)) continue;
      auto first = [&](Value x) { return b_.slice(runs(x), 2, 0, 1); };
      Values terms{first(scale)};
      if (w.zero) terms.push_back(b_.map(Fn::neg, {b_.mul(first(w.zero), terms[0])}));
      if (w.offset)
        terms = {terms[0], w.zero ? b_.add(terms[1], first(w.offset)) : first(w.offset)};
      return b_.concat(mapped(terms, [&](Value x) { return simplified(b_, b_.narrow(x, dtype)); }),
                       2);
    }
    return nullptr;
  }

  // Only the weights are quantized.
  Value fuse_weights(Value c, const Quantized& w) {
    const DType dtype = c->operand(Role::x)->dtype;
    if (!is_quantized(w.values->dtype) || numel(w.values->shape) == 0) return nullptr;
    Value scale = nullptr, group_scales = nullptr;
    if (!w.zero && !w.offset && varies_only_along(w.scale, {1})) {
      scale = by_column(c, w.scale, 1);
    } else {
      group_scales = group_scales_of(w, dtype);
      if (!group_scales) return nullptr;
    }
    Value nibbles = packed_nibbles(w.values);
    Node model = *c;
    model.sparse = false;
    return contraction_like(b_, model, c->shape,
                            {c->operand(Role::x), nibbles ? nibbles : w.values,
                             c->operand(Role::bias), scale, group_scales});
  }

  // A batched matmul whose weights are quantized is a grouped one, with groups of equal size.
  Value fuse_stack(Value c) {
    Value x = c->operand(Role::x), w = c->operand(Role::w);
    const Shape batches{c->shape[0]};
    if (c->operand(Role::bias) || c->dtype != x->dtype || !numel(w->shape).constant() ||
        numel(w->shape) == 0)
      return nullptr;
    const Expr rows = c->shape[1];
    Value ends = b_.cast(b_.index((axes_of(batches)[0] + 1) * rows, batches), DType::i32);
    Value all_rows = b_.reshape(x, {1, batches[0] * rows, x->shape[2]});
    Value plain = b_.grouped_matmul(all_rows, w, ends, {.tf32 = c->tf32});
    Value grouped = plain->op == Op::grouped_matmul ? fused_grouped(plain) : nullptr;
    return grouped ? b_.reshape(grouped, c->shape) : nullptr;
  }

  Builder& b_;
  const PassOptions& options_;
};

}  // namespace

Graph fuse_dequantize(const Graph& graph, const PassOptions& options) {
  const std::vector<bool> from_weights = depends_only_on_weights(graph);
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->op == Op::grouped_matmul && !has_packing(old) &&
        from_weights[old->operand(Role::w)->id]) {
      Value grouped = r.keep(old);
      return grouped->op == old->op ? Fuser(r, options).fused_grouped(grouped) : nullptr;
    }
    Value kept = is_contraction(old) ? r.keep(old) : nullptr;
    return kept && is_contraction(kept) && !has_packing(kept)
               ? Fuser(r, options).fused(kept, from_weights[old->operand(Role::w)->id])
               : nullptr;
  });
}

}  // namespace kiln::passes
