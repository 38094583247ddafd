// After a nearest upsampling, a convolution computes each product several times, since the pixels
// repeat. Taps that lie a whole factor apart read neighbouring pixels of the small image, so they
// form a "part": a convolution of the small image. With a factor of 2 and three taps:
//
//   outer[q] = w0 x[q - 1] + w2 x[q]        y[2q]     = outer[q] + middle[q]
//   middle[q] = w1 x[q]                     y[2q + 1] = outer[q + 1] + middle[q]
//
// In two dimensions that leaves a quarter of the products, and the large image is never written.
// The parts stay in float32, so each result is the sum of the same products as before. Summing the
// weights instead would round them, and would hide that infinities of both signs meet.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMaxFactor = 8, kMaxParts = 9;
// Writing a part's sum and reading it again takes as long as this many 16-bit products.
constexpr double kProductsPerSum = 1600;
// Each part is a launch, so it has to save this many for each multiprocessor.
constexpr double kWorthALaunch = 1 << 24;

// How often the conv's image repeats each pixel along a spatial axis.
int64_t factor_along(Value conv, int k) {
  const Window& window = conv->window;
  if (window.stride[k] != 1 || window.dilation[k] != 1 || window.padding[k] < 0) return 1;
  Value image = conv->operand(Role::x);
  const Index source = look_through(whole(image), true).index;
  for (int64_t factor = kMaxFactor; factor > 1; factor--) {
    Index first = axes_of(image->shape);
    first[k + 1] = first[k + 1] / factor * factor;
    if (image->shape[k + 1] % factor == 0 && at(source, image->shape, first) == source)
      return factor;
  }
  return 1;
}

// How many parts there are along each spatial axis.
Shape parts_along(Value conv, const Ints& factors) {
  Shape parts;
  for (size_t k = 0; k < factors.size(); k++)
    parts.push_back(min(conv->operand(Role::w)->shape[k + 1], factors[k]));
  return parts;
}

bool gains(Value conv, const Ints& factors, const PassOptions& options) {
  Value w = conv->operand(Role::w);
  auto count = [](const Shape& shape) { return static_cast<double>(numel(shape).hint()); };
  const double repeats = count({factors.begin(), factors.end()});
  const double parts = count(parts_along(conv, factors));
  // A product's time, against that of a 16-bit one on tensor cores.
  const double slowness = is_half(w->dtype) ? 1 : conv->tf32 ? 2 : 16;
  // In 16-bit products, for each result.
  const double saved = count({w->shape.begin() + 1, w->shape.end()}) * (1 - 1 / repeats) * slowness;
  const double launches = parts * kWorthALaunch * static_cast<double>(options.parallelism);
  return parts <= kMaxParts && saved >= kProductsPerSum * parts / repeats &&
         saved * count(conv->shape) >= launches;
}

// The part that begins at `first_tap`, spread over the conv's result.
Value part_of(Rewriter& r, Value conv, const Ints& factors, const Index& first_tap) {
  Value x = r.operand_of(conv, Role::x), w = r.operand_of(conv, Role::w);
  Node model = *conv;
  model.dtype = DType::f32;
  Shape shape = conv->shape;
  Index index = axes_of(shape);
  for (int64_t k = 0; k < std::ssize(factors); k++) {
    const int64_t axis = k + 1, factor = factors[k];
    if (factor == 1) continue;
    const Expr tap = first_tap[k];
    x = r.slice(x, axis, 0, x->shape[axis] / factor, factor);
    w = r.slice(w, axis, tap, ceil_div(w->shape[axis] - tap, Expr(factor)), factor);
    // The pixel of the small image that the part's first tap reads for a result.
    auto pixel = [&](Expr result) { return (result + tap - conv->window.padding[k]) / factor; };
    model.window.padding[k] = -pixel(0).hint();
    shape[axis] = pixel(shape[axis] - 1) - pixel(0) + 1;
    index[axis] = pixel(index[axis]) - pixel(0);
  }
  return r.view(contraction_like(r, model, shape, {x, w}), conv->shape, index);
}

}  // namespace

Graph fold_upsampling(const Graph& graph, const PassOptions& options) {
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->op != Op::conv || old->gaps || old->sparse) return nullptr;
    Value w = old->operand(Role::w);
    if (!(is_half(w->dtype) || w->dtype == DType::f32) || !symbols_of(*w).empty()) return nullptr;
    Ints factors;
    for (int k = 0; k < old->rank() - 2; k++) factors.push_back(factor_along(old, k));
    if (!gains(old, factors, options)) return nullptr;

    const Shape parts = parts_along(old, factors);
    Value sum = nullptr;
    for (int64_t number = 0; number < numel(parts).hint(); number++) {
      Value part = part_of(r, old, factors, unflatten(number, parts));
      sum = sum ? r.add(sum, part) : part;
    }
    if (Value scale = r.operand_of(old, Role::scale)) sum = r.mul(sum, scale);
    if (Value bias = r.operand_of(old, Role::bias)) sum = r.add(sum, bias);
    return r.narrow(sum, old->dtype);
  });
}

}  // namespace kiln::passes
