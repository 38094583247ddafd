// Ops that look at a tensor's memory, or change the tensor itself rather than its elements.
#include "aten/families.h"

namespace kiln::aten {
namespace {

DType integer_of_size(int bytes) {
  return bytes == 1 ? DType::u8 : bytes == 2 ? DType::i16 : bytes == 4 ? DType::i32 : DType::i64;
}

// bfloat16 is the upper half of float32. A fused loop may not have rounded it yet, so this does.
Val to_bits(Val x) {
  if (x.dtype() == DType::bf16) {
    const Val wide = to_bits(x.widen()), to_nearest_even = (map(Fn::shr, wide, 16) & 1) + 0x7fff;
    return map(Fn::shr, wide + where(is_nan(x.widen()), 0, to_nearest_even), 16).cast(DType::i16);
  }
  return is_float(x.dtype()) ? map(Fn::bitcast, x) : x.cast(integer_of_size(byte_size(x.dtype())));
}

Val from_bits(Val bits, DType dtype) {
  if (dtype != DType::bf16) return is_float(dtype) ? map(Fn::bitcast, bits) : bits.cast(dtype);
  return map(Fn::bitcast, map(Fn::shl, bits.cast(DType::i32), 16)).cast(dtype);
}

// Cuts each integer into smaller ones, or joins neighbours, lowest bytes first.
Val regrouped(Val x, int bytes) {
  const int from = byte_size(x.dtype());
  const DType type = integer_of_size(bytes);
  if (from == bytes) return x;
  const int64_t last = x.rank() - 1, ratio = std::max(from, bytes) / std::min(from, bytes);
  const Val shifts = iota(x.builder(), ratio) * (8 * std::min(from, bytes));
  if (from > bytes)
    return map(Fn::shr, x.unsqueeze(last + 1), shifts.cast(x.dtype()))
        .cast(type)
        .reshape(replaced(x.shape(), last, x.size(last) * ratio));
  const Shape shape = replaced(x.shape(), last, x.size(last) / ratio);
  const Val pieces = x.reshape(joined(shape, {ratio})).cast(type) & ((int64_t{1} << 8 * from) - 1);
  return map(Fn::shl, pieces, shifts.cast(type)).sum({last + 1}).reshape(shape);
}

Val bits_as(Val x, DType dtype) { return regrouped(to_bits(x), byte_size(dtype)); }

class Reinterpretation : public Mirror {
 public:
  explicit Reinterpretation(Tensor source) : source_(std::move(source)), seen_(source_.read()) {}

  Val current(Val stored) const override {
    const Val now = source_.read();
    if (now.node() == seen_.node()) return stored;
    return from_bits(bits_as(now, stored.dtype()), stored.dtype());
  }

  // A float or a bool may not keep every pattern of bits, so the other elements are the source's.
  void write_back(Val value, Val changed) override {
    const Val bits = where(changed, to_bits(value), bits_as(source_.read(), value.dtype()));
    source_.write(from_bits(bits_as(bits, source_.dtype()), source_.dtype()));
    seen_ = source_.read();
  }

 private:
  Tensor source_;
  Val seen_;  // What the source held when the storage last agreed with it.
};

Tensor window_on(const Tensor& x, const Call& c) {
  const Arg& offset = c["storage_offset"];
  if (offset && x.storage().input && x.storage().meta.offset != 0)
    fail<Unsupported>("it addresses the memory around an input");
  return x.with_layout(c["size"].sizes(),
                       {offset ? offset.size() : x.layout().offset, c["stride"].sizes()});
}

void refuse_to_change_input(const Call& c) {
  const Tensor& x = c[0].tensor();
  if (x.storage().input && x.is_whole())
    fail<Unsupported>("it changes the shape or the strides of an input");
}

// What lies beyond the old memory is undefined, and 0 here.
Tensor resize(const Call& c) {
  const Tensor& x = c[0].tensor();
  const Shape shape = c[1].is_tensor() ? c[1].tensor().shape() : c[1].sizes();
  if (shape == x.shape() && !c["memory_format"]) return x;
  refuse_to_change_input(c);
  if (is_empty(x.storage().value.shape()))
    return Tensor(constant(c.builder(), 0, x.dtype(), shape));
  const Expr offset = x.layout().offset, room = numel(x.storage().value.shape()) - offset;
  const Affine layout{offset, dense_strides(shape, c.expected.at(0).order())};
  if (provably_le(numel(shape), room)) return x.with_layout(shape, layout);
  const Val rest = x.with_layout({room}, {offset, {1}}).read();
  const Tensor grown(rest.padded_view(shape, {dot(axes_of(shape), layout.strides)}, 0));
  x.storage().has_twin = grown.storage().has_twin = true;
  return grown;
}

Arg as_view(const Call& c, size_t suffix) {
  const std::string op = c.op.substr(0, c.op.size() - suffix);
  return (*rules().find(op == "_reshape" ? "reshape" : op))(
      {c.context, op, c.names, c.args, c.expected});
}

}  // namespace

Tensor reinterpreted(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  for (DType type : {x.dtype(), dtype})
    if (type == DType::f16 || is_float8(type))
      fail<Unsupported>("it looks at the bits of {}", long_name(type));
  const Tensor result(from_bits(bits_as(x.read(), dtype), dtype));
  result.storage().mirror = std::make_shared<Reinterpretation>(x);
  return result;
}

void add_memory(Rules& rules) {
  rules.add("as_strided prims.as_strided",
            [](const Call& c) { return window_on(c[0].tensor(), c); });
  rules.add("as_strided_scatter", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    if (!x.is_whole()) fail<Unsupported>("it addresses the memory of a view");
    x.layout();  // The copy has these strides, so they matter.
    Tensor copy(x.read());
    copy.set_meta(x.meta());
    window_on(copy, c).write(c[1].val());
    return copy.read();
  });
  rules.add("resize_ resize_as_", resize);

  // These give the view. The graph goes on with it in place of their operand.
  rules.add("t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_", [](const Call& c) {
    refuse_to_change_input(c);
    return as_view(c, 1);
  });
  rules.add("detach_", [](const Call& c) { return c[0]; });
  rules.add(
      "_reshape_copy _reshape_alias_copy alias_copy as_strided_copy detach_copy diagonal_copy "
      "expand_copy narrow_copy permute_copy select_copy slice_copy split_copy "
      "split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy "
      "unsqueeze_copy view_copy",
      [](const Call& c) {
        const Arg views = as_view(c, std::strlen("_copy"));
        const Args copies = mapped(views.list(), [](const Arg& x) { return Arg(x.val()); });
        return views.is_list() ? Arg(copies) : copies.at(0);
      });
}

}  // namespace kiln::aten
