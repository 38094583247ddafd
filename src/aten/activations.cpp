#include <numbers>

#include "aten/families.h"

namespace kiln::aten {
namespace {

template <class F>
Rule activation(F f) {
  return [=](const Call& c) -> Arg { return f(c, c.wide(c[0])); };
}

Val gelu(const Call& c, Val x) {
  if (c["approximate"].text() != "tanh") return map(Fn::gelu, x);
  constexpr double kCubic = 0.044715, kSlope = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (!is_half(c.dtype())) return x * 0.5 * (tanh((x + x * x * x * kCubic) * kSlope) + 1);
  // (tanh(u) + 1) / 2 is sigmoid(2 u), which has a quick form for results of 16 bits.
  return x * map(Fn::sigmoid, x * (x * x * (2 * kSlope * kCubic) + 2 * kSlope));
}

Val elu(Val x, double alpha, double scale, double input_scale) {
  return where(x > 0, x * scale, map(Fn::expm1, x * input_scale) * (alpha * scale));
}

Val leaky(Val x, Operand slope) { return where(x > 0, x, x * slope); }
// A comparison would make all that feeds it round as eager does; see passes/mark_exact.cpp. With
// the usual slopes a maximum gives the same, also for NaN, infinities and zeros.
Val leaky_relu(const Call& c, Val x) {
  const std::optional<Scalar> slope = c[1].known();
  const bool is_usual = slope && slope->real() >= 0x1p-20 && slope->real() <= 1;
  return is_usual ? maximum(x, x * c.wide(c[1])) : leaky(x, c.wide(c[1]));
}
Val log_sigmoid(Val x) { return minimum(x, 0) - map(Fn::log1p, exp(-abs(x))); }

bool drops(const Call& c) { return (!c["train"] || c["train"].flag()) && !c["p"].equals(0); }

Arg dropout(const Call& c) {
  if (!drops(c)) return c[0];
  if (c.op.ends_with("alpha_dropout")) fail<Unsupported>("it is in training mode");
  const Val x = c.wide(c[0]);
  Shape shape = x.shape();
  if (c.op == "feature_dropout") std::fill(shape.begin() + 2, shape.end(), 1);
  return dropped(c, x, c["p"].real(), shape).first;
}

}  // namespace

void add_activations(Rules& rules) {
  rules.add("relu", activation([](auto&, Val x) { return maximum(x, 0); }));
  rules.add("relu6", activation([](auto&, Val x) { return clamp(x, 0, 6); }));
  rules.add("gelu", activation(gelu));
  rules.add("silu", activation([](auto&, Val x) { return x * sigmoid(x); }));
  rules.add("mish", activation([](auto&, Val x) { return x * tanh(map(Fn::log1p, exp(x))); }));
  rules.add("hardsigmoid", activation([](auto&, Val x) { return clamp(x + 3, 0, 6) * (1.0 / 6); }));
  rules.add("hardswish",
            activation([](auto&, Val x) { return x * clamp(x + 3, 0, 6) * (1.0 / 6); }));
  rules.add("leaky_relu", activation(leaky_relu));
  rules.add("prelu", activation([](const Call& c, Val x) {
              const Val slope = c.wide(c[1]).flat();
              return leaky(x, x.rank() < 2 ? slope.reshape({}) : slope.placed(1, x.rank()));
            }));
  rules.add("_prelu_kernel",
            activation([](const Call& c, Val x) { return leaky(x, c.wide(c[1])); }));
  rules.add("rrelu", activation([](const Call& c, Val x) {
              const double low = c["lower"].real(), high = c["upper"].real();
              if (!c["training"].flag()) return leaky(x, (low + high) / 2);
              return leaky(x, low + uniform(c, x.shape(), x.dtype()) * (high - low));
            }));
  rules.add("elu", activation([](const Call& c, Val x) {
              return elu(x, c["alpha"].real(), c["scale"].real(), c["input_scale"].real());
            }));
  rules.add("celu", activation([](const Call& c, Val x) {
              return elu(x, c["alpha"].real(), 1, 1 / c["alpha"].real());
            }));
  rules.add("selu", activation([](auto&, Val x) {
              return elu(x, 1.6732632423543772, 1.0507009873554805, 1);
            }));
  rules.add("softplus", activation([](const Call& c, Val x) {
              const Val beta = c.wide(c["beta"]), scaled = x * beta;
              return where(scaled > c.wide(c["threshold"]), x, map(Fn::log1p, exp(scaled)) / beta);
            }));
  rules.add("log_sigmoid log_sigmoid_forward", [](const Call& c) -> Arg {
    const Val result = log_sigmoid(c.wide(c[0]));
    return c.expected.size() == 1 ? Arg(result) : Args{result};
  });
  rules.add("threshold", activation([](const Call& c, Val x) {
              return where(x <= c.wide(c[1]), c.wide(c[2]), x);
            }));
  rules.add("hardshrink", activation([](const Call& c, Val x) {
              return where(abs(x) <= c.rounded(c[1]), 0, x);
            }));
  rules.add("softshrink", activation([](const Call& c, Val x) {
              const Val bound = c.wide(c[1]);
              return where(abs(x) <= bound, 0, x - map(Fn::copysign, bound, x));
            }));
  rules.add("glu", activation([](const Call& c, Val x) {
              const int64_t axis = c[1].axis(x.rank());
              const Expr half = x.size(axis) / 2;
              c.builder().require_equal(half * 2, x.size(axis), "glu halves an even size");
              return x.slice(axis, 0, half) * sigmoid(x.slice(axis, half, half));
            }));
  rules.add("dropout feature_dropout alpha_dropout feature_alpha_dropout", dropout);
  rules.add("native_dropout", [](const Call& c) {
    const Val x = c.wide(c[0]);
    if (!drops(c)) return Args{x, constant(c.builder(), 1, DType::b8, x.shape())};
    const auto [result, mask] = dropped(c, x, c["p"].real(), x.shape());
    return Args{result, mask};
  });
}

}  // namespace kiln::aten
