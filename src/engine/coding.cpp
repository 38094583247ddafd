#include "engine/coding.h"

#include "aten/weight_codes.h"
#include "ir/packed_weights.h"

namespace kiln {
namespace {

using aten::Val;

constexpr int64_t kLongestAxis = 1 << 30, kMostAxes = 5;

}  // namespace

void Coding::validate() const {
  auto require = [&](bool holds) {
    if (!holds) fail<InputError>("the coding of '{}' makes no sense", weight);
  };
  require(shape.size() >= 2 && shape.size() <= kMostAxes && std::ranges::min(shape) > 0);
  require(source == DType::f32 || is_half(source));
  require(!is_stack || (shape.size() == 3 && smoothed.empty()));
  require(shape.size() == 2 || is_stack ? means.empty() : !is_transposed && is_quantized(dtype));
  require(is_quantized(dtype) || (dtype == DType::u8 && group > 0 && group <= kLongestAxis &&
                                  group % 2 == 0 && channels() % group == 0));
  const int64_t groups = std::ssize(means) / channels();
  require(means.empty() || (std::ssize(means) % channels() == 0 && shape[0] % groups == 0));
}

Graph Coding::encoder() const {
  Builder b;
  auto input = [&](const std::string& name, DType type, const Shape& sizes) {
    return Val(b, b.input(name, type, sizes));
  };
  const int64_t unit = dtype == DType::u8 ? group : 1;
  const Expr outputs = Expr::symbol("outputs", {1, kLongestAxis}, 1024);
  const Expr inputs = unit * Expr::symbol("runs", {1, kLongestAxis / unit}, ceil_div(1024, unit));
  Shape sizes(shape.begin(), shape.end());
  sizes[is_stack + is_transposed] = outputs;
  sizes[is_stack + !is_transposed] = inputs;

  const Val given = input("weight", source, sizes);
  Val smoothing, averages;
  if (!smoothed.empty()) {
    const Val multiplier = input("multiplier", DType::f32, {inputs});
    smoothing = multiplier * input("scale", DType::f32, {1});
  }
  if (!means.empty())
    averages = input("means", DType::f32, {Expr::symbol("groups", {1, kLongestAxis}, 1), inputs});
  Val rows = is_transposed ? transposed(given) : given;
  if (is_stack) rows = rows.reshape({shape[0] * outputs, inputs});
  for (const Val& part : aten::encode_weight(rows, dtype, group, smoothing, averages))
    b.graph().outputs.push_back({part.node()});
  return b.finish();
}

std::string Coding::encoder_key() const {
  const auto fixed = is_stack ? std::span(shape).first(1) : std::span(shape).subspan(2);
  return fmt::format("{} {} {} {} {} {} {} {}", source, dtype, group, is_transposed,
                     smoothed.empty(), means.empty(), is_stack, fixed);
}

std::vector<std::string> Coding::factors() const {
  if (smoothed.empty()) return {};
  return {smoothed + ".multiplier", smoothed + ".scale"};
}

std::vector<std::string> Coding::parts() const {
  std::string stem = is_transposed ? weight + ".transposed" : weight;
  if (!smoothed.empty()) stem += ".for_" + smoothed;
  std::vector<std::string> names{stem + ".codes", stem + ".scale"};
  if (!means.empty()) names.push_back(stem + ".shift");
  return names;
}

}  // namespace kiln
