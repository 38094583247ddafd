// The ops of quantized models: Kiln's own, PyTorch's, PT2E's and ModelOpt's. Each becomes codes and
// their scales, which the pass fuse-dequantize takes into contractions.
#include "aten/families.h"
#include "aten/weight_codes.h"
#include "ir/packed_weights.h"

namespace kiln::aten {
namespace {

Val single(const Call& c, const Arg& x) { return c.as(x, DType::f32); }

Val quantized(Val x, DType dtype, bool exact = true) {
  return {x.builder(), x.builder().quantize(x.node(), dtype, exact)};
}

// clamp(round(x) + zero, low, high), as `dtype`.
Val to_integers(Val x, Val zero, int64_t low, int64_t high, DType dtype) {
  if (zero && !(zero.node()->op == Op::constant && zero.node()->value.real() == 0))
    x = map(Fn::round, x) + zero;
  if (byte_size(dtype) > 1) return clamp(map(Fn::round, x), low, high).cast(dtype);
  return quantized(high - low == 255 ? x : clamp(x, low, high), dtype);
}

DType holding(int64_t low, int64_t high) {
  return low >= -128 && high <= 127 ? DType::i8 : low >= 0 && high <= 255 ? DType::u8 : DType::i32;
}

// The upper half of each byte once it is shifted up by `shift`, as a signed number.
Val nibbles(Val bytes, Val shift) {
  return map(Fn::shr, map(Fn::shl, bytes.cast(DType::i8), shift.cast(DType::i8)), 4);
}

// Spreads each element of the last axis over a run of that axis of `like`.
Val spread(Val x, Val like) {
  if (x.rank() == 0 || x.size(-1) == 1 || x.size(-1) == like.size(-1)) return x;
  const Shape shape = replaced(x.shape(), x.rank() - 1, like.size(-1));
  Index i = axes_of(shape);
  i.back() = i.back() / (like.size(-1) / x.size(-1));
  return x.view(shape, i);
}

// The scale and the zero point of an op of PyTorch's, ready to broadcast.
struct Parameters {
  explicit Parameters(const Call& c) {
    const int64_t rank = c[0].tensor().rank();
    auto placed = [&](Val x) {
      return c["axis"] ? x.flat().placed(c["axis"].axis(rank), rank) : x.reshape({});
    };
    const Val given =
        placed(c.as(c[1], c[1].is_tensor() ? compute_type(c[1].tensor().dtype()) : DType::f64));
    scale = given.cast(DType::f32);
    inverse = c.op.starts_with("fake") ? 1.0 / scale : (1.0 / given).cast(DType::f32);
    if (c[2]) zero = placed(single(c, c[2]));
  }
  Val restored(Val codes) const {
    const Val wide = codes.cast(DType::f32);
    return (zero ? wide - zero : wide) * scale;
  }
  Val scale, inverse, zero;
};

Val quantize_decomposed(const Call& c) {
  const Parameters p(c);
  const Val scaled = single(c, c[0]) * p.inverse;
  const int64_t low = c["quant_min"].integer(), high = c["quant_max"].integer();
  if (is_integer(c.dtype())) return to_integers(scaled, p.zero, low, high, c.dtype());
  return clamp(map(Fn::round, scaled) + p.zero, low, high).cast(c.dtype());
}

Val fake_quantize(const Call& c) {
  if (c[2].is_tensor() && is_float(c[2].tensor().dtype()))
    fail<Unsupported>("its zero points are floats");
  const Parameters p(c);
  const int64_t low = c["quant_min"].integer(), high = c["quant_max"].integer();
  const Val codes = to_integers(single(c, c[0]) * p.inverse, p.zero, low, high, holding(low, high));
  return p.restored(codes).cast(compute_type(c.dtype()));
}

// ModelOpt's fake quantization, given the largest magnitude.
Val model_optimizer(const Call& c) {
  const int64_t bits = c["num_bits"].integer(), exponent = c["exponent_bits"].integer();
  if ((exponent != 0 && (bits != 8 || exponent != 4)) || bits < 2 || bits > 16 || c["block_size"])
    fail<Unsupported>("of ModelOpt's formats only integers and E4M3 are supported");
  const Val x = single(c, c[0]), amax = single(c, c[1]);
  if (exponent) {
    const Val scale = 448.0 / where(is_inf(448.0 / amax), 1.0, amax);
    return quantized(x * scale, DType::e4m3).widen() * (1.0 / scale);
  }
  const bool is_unsigned = c["unsigned"].flag();
  const int64_t high = (int64_t{1} << (bits - 1 + is_unsigned)) - 1;
  const int64_t low = is_unsigned ? 0 : -high - !c["narrow_range"].flag();
  const Val is_tiny = amax <= 0x1p-24, scale = high / amax;
  const Val codes = to_integers(x * where(is_tiny, 0.0, scale), {}, low, high, holding(low, high));
  return codes.cast(DType::f32) * (1.0 / where(is_tiny, 1.0, scale));
}

// a[M, K] times b[K, N].
Val product_of_codes(const Call& c, Val a, Val b, DType result, bool full_precision) {
  c.builder().require_equal(a.size(1), b.size(0), "the matrices' depths are equal");
  Node node;
  node.op = Op::matmul;
  node.dtype = result;
  node.shape = {1, a.size(0), b.size(1)};
  node.full_precision = full_precision;
  node.roles = {Role::x, Role::w};
  node.in = {a.unsqueeze(0).node(),
             transposed(b).broadcast({b.size(1), a.size(1)}).unsqueeze(0).node()};
  return Val(c.builder(), c.builder().add_node(std::move(node))).squeeze({0});
}

// Unsigned codes are signed ones plus 128.
Val int_mm(const Call& c) {
  const Val a = c[0].val(), b = c[1].val();
  if (a.dtype() == DType::i8) return product_of_codes(c, a, b, DType::i32, false);
  return product_of_codes(c, map(Fn::bit_xor, a, 128).cast(DType::i8), b, DType::i32, false) +
         b.cast(DType::i32).sum({0}) * 128;
}

Val scaled_mm(const Call& c) {
  Val a = c[0].val(), b = c[1].val(), rows = c[2].val(), columns = c[3].val();
  auto is_one = [](Val x) { return numel(x.shape()) == 1; };
  if (!(is_one(rows) || rows.shape() == Shape{a.size(0), 1}) ||
      !(is_one(columns) || columns.shape() == Shape{1, b.size(1)}) || rows.dtype() != DType::f32)
    fail<Unsupported>("it scales blocks, not rows and columns");
  if (is_float8(c.dtype())) fail<Unsupported>("its result is float8");
  if (a.dtype() != DType::e4m3 || b.dtype() != DType::e4m3)
    std::tie(a, b) = std::pair(a.cast(DType::f16), b.cast(DType::f16));
  const Val y = product_of_codes(c, a, b, DType::f32, !c["use_fast_accum"].flag()) * columns * rows;
  return c["bias"] ? y + single(c, c["bias"]) : y;
}

// PyTorch packs [N, K] as i32[N / 8, K / (32 * words), 32, words], in the order of mma's fragments.
Val int4_mm(const Call& c) {
  const Val x = c[0].val(), packed = c[1].val(), table = c[3].val().widen();
  if (packed.rank() != 4 || packed.dtype() != DType::i32)
    fail<Unsupported>("its weights are not packed for CUDA");
  const Shape shape{packed.size(0) * 8, x.size(1)};
  const Index i = axes_of(shape);
  const Expr n = i[0], k = i[1], words = packed.size(3), group = k / c[2].integer();
  const Val word =
      packed.view(shape, {n / 8, k / (32 * words), n % 8 * 4 + k / 2 % 4, k / 32 % words});
  const Val shift = index_value(c.builder(), k / 8 % 4 * 4 + k % 2 * 16, shape).cast(DType::i32);
  const Val codes = nibbles(map(Fn::bit_xor, map(Fn::shr, word, shift), 8), shift.like(4));
  const Val w =
      codes.cast(DType::f32) * table.view(shape, {group, n, 0}) + table.view(shape, {group, n, 1});
  return linear(c, x, w.narrow(x.dtype()), {});
}

// The first operand, read at a position that is out of range unless `holds`.
Val assuming(const Call& c) {
  Builder& b = c.builder();
  const Val x = c[0].val().unsqueeze(0), position = (~c[1].val()).cast(DType::i64);
  const auto origin = b.origin();
  b.set_origin(std::make_shared<const Origin>(
      Origin{std::string(kAssumption), origin ? origin->module : "", c[2].text()}));
  const Val checked = gather(x, x.shape(), axes_of(x.shape()), {0}, {position});
  b.set_origin(origin);
  return checked.squeeze({0});
}

bool holds_float8(const Arg& x) {
  if (x.is_list()) return std::ranges::any_of(x.list(), holds_float8);
  return x.is_tensor() && is_float8(x.tensor().dtype());
}

}  // namespace

bool involves_float8(const Call& c) {
  return std::ranges::any_of(c.args, holds_float8) ||
         std::ranges::any_of(c.expected, is_float8, &Meta::dtype);
}

bool takes_float8(const std::string& op) {
  constexpr std::string_view kOps =
      " to type_as _to_copy prims.convert_element_type copy clone contiguous detach alias view "
      "_unsafe_view reshape flatten unflatten squeeze unsqueeze expand permute transpose t mT "
      "numpy_T slice select narrow split split_with_sizes chunk unbind cat stack embedding index "
      "index_select index_copy gather sym_size sym_numel zeros zeros_like empty _scaled_mm ";
  return kOps.find(' ' + op + ' ') != std::string_view::npos ||
         op.find("quantize") != std::string::npos;
}

void add_quantization(Rules& rules) {
  rules.add("kiln.quantize", [](const Call& c) {
    const Val scaled = c[1] ? single(c, c[0]) * single(c, c[1]) : single(c, c[0]);
    return quantized(c["zero"].integer() ? scaled + c["zero"].integer() : scaled, c.dtype(), false);
  });
  rules.add("kiln.dequantize", [](const Call& c) {
    Val codes = c[0].val();
    if (codes.dtype() == DType::u8) {
      const Shape shape = replaced(codes.shape(), codes.rank() - 1, codes.size(-1) * 2);
      Index i = axes_of(shape);
      const Expr k = std::exchange(i.back(), i.back() / 2);
      codes = nibbles(codes.view(shape, i), index_value(c.builder(), 4 - k % 2 * 4, shape));
    }
    const Val wide = codes.cast(DType::f32);
    return (c["zero"].integer() ? wide - c["zero"].integer() : wide) *
           spread(single(c, c[1]), codes);
  });
  rules.add("kiln.quantize_weight", [](const Call& c) {
    const Vals parts = encode_weight(c[0].val(), c.dtype(), c["group"].integer());
    return Arg(Arg::List{parts[0], parts[1]});
  });
  rules.add(kAssumption, assuming);
  rules.add("quantized_decomposed.quantize_per_tensor quantized_decomposed.quantize_per_channel",
            quantize_decomposed);
  rules.add(
      "quantized_decomposed.dequantize_per_tensor quantized_decomposed.dequantize_per_channel",
      [](const Call& c) {
        return Parameters(c).restored(c[0].val()).cast(compute_type(c.dtype()));
      });
  rules.add("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine", fake_quantize);
  rules.add("tensorrt.quantize_op",
            [](const Call& c) { return model_optimizer(c).cast(compute_type(c.dtype())); });
  rules.add("_int_mm", int_mm);
  rules.add("_scaled_mm", scaled_mm);
  rules.add("_weight_int4pack_mm", int4_mm);
  rules.add("_weight_int8pack_mm", [](const Call& c) {
    const Val w = c[1].val().cast(DType::f32) * single(c, c[2]).unsqueeze(1);
    return linear(c, c[0].val(), w.narrow(c.dtype()), {});
  });
}

}  // namespace kiln::aten
