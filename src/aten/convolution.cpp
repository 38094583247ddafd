// Convolutions. The IR has channels last, so each is wrapped in permutations, which cancel.
#include "aten/families.h"

namespace kiln::aten {
namespace {

Val channels_last(Val x) { return x.move_axis(1, x.rank() - 1); }

// For integers, which the IR's conv does not take.
Val sum_of_products(Val x, Val w, Val bias, const Window& window, const Shape& spatial) {
  const int64_t n = std::ssize(spatial);
  const Shape shape = joined(joined({x.size(0)}, spatial), w.shape());
  const Index i = axes_of(shape);
  Index source{i[0]};
  for (int64_t k = 0; k < n; ++k)
    source.push_back(i[1 + k] * window.stride[k] + i[n + 2 + k] * window.dilation[k] -
                     window.padding[k]);
  source.push_back(i[n + 1] / (w.size(0) / window.groups) * w.size(-1) + i.back());
  const Ints inner = sequence(n + 2, std::ssize(shape));
  const Val total = (x.padded_view(shape, source, 0) * w).sum(inner).squeeze(inner);
  return bias ? total + bias : total;
}

Val conv(const Call& c, Val x, Val w, Val bias, const Window& window, const Shape& spatial) {
  if (!is_float(x.dtype())) return sum_of_products(x, w, bias, window, spatial);
  return {c.builder(),
          c.builder().conv(x.node(), w.node(), bias.node(), window, spatial,
                           c.context.options.for_conv(numel(sublist(w.shape(), 1, w.rank()))))};
}

Val forward(const Call& c, Val x, Val w, Val bias, Window window) {
  Shape spatial;
  const bool is_same = c["padding"].get<std::string>() && c["padding"].text() == "same";
  for (int64_t k = 0; k < w.rank() - 2; ++k) {
    const Expr reach = (w.size(k + 2) - 1) * window.dilation[k];
    if (is_same) window.padding[k] = Arg(reach / 2).integer();
    const Expr room = x.size(k + 2) + (is_same ? reach : 2 * window.padding[k]) - reach - 1;
    c.builder().require_le(0, room, "a convolution's kernel fits in its padded input");
    spatial.push_back(room / window.stride[k] + 1);
  }
  return conv(c, channels_last(x), channels_last(w), bias, window, spatial);
}

// The IR's conv has a constant window, so one that follows from sizes is a matmul of patches. Such
// are filters of each sample's own, with a group for each, and the padding of a long causal filter.
Val of_patches(const Call& c, Val x, Val w, Val bias) {
  const int64_t n = w.rank() - 2;
  const Shape stride = c["stride"].sizes(n), padding = c["padding"].sizes(n);
  const Shape dilation = c["dilation"].sizes(n), filter = sublist(w.shape(), 1, w.rank());
  const Expr groups = c["groups"].size(), outputs = w.size(0) / groups;
  c.builder().require_equal(x.size(1), groups * filter[0], "the groups divide the channels");
  c.builder().require_equal(w.size(0), groups * outputs, "the groups divide the filters");
  Shape places{x.size(0)};
  for (int64_t k = 0; k < n; ++k) {
    const Expr room = x.size(k + 2) + 2 * padding[k] - (filter[k + 1] - 1) * dilation[k] - 1;
    c.builder().require_le(0, room, "a convolution's kernel fits in its padded input");
    places.push_back(room / stride[k] + 1);
  }
  const Shape shape = joined(joined({groups}, places), filter);
  const Index i = axes_of(shape);
  Index source{i[1], i[0] * filter[0] + i[n + 2]};
  for (int64_t k = 0; k < n; ++k)
    source.push_back(i[2 + k] * stride[k] + i[n + 3 + k] * dilation[k] - padding[k]);
  const Val patches =
      x.padded_view(shape, source, 0).reshape({groups, numel(places), numel(filter)});
  const Val y = contract(c, patches, w.reshape({groups, outputs, numel(filter)}))
                    .move_axis(0, 1)
                    .reshape(joined(places, {w.size(0)}));
  return bias ? (y.widen() + bias.widen()).narrow(y.dtype()) : y;
}

bool has_constant_window(const Call& c) {
  auto is_constant = [&](const char* name) {
    return std::ranges::none_of(c[name].list(), [](const Arg& x) { return x.get<Expr>(); });
  };
  return std::ranges::all_of(std::array{"stride", "padding", "dilation", "groups"}, is_constant);
}

// One spatial axis of a transposed convolution. With stride s, its outputs fall into s phases, and
// each phase is a plain convolution with every s-th tap. Output j is phase (j + skipped) % s of
// that convolution's result number (j + skipped) / s.
struct Phases {
  Expr taps, padding;  // Of the plain convolution.
  int64_t skipped;

  // `span` is how far the filter reaches, with its dilation.
  static Phases of(Expr span, int64_t stride, int64_t padding, int64_t skipped) {
    const Expr before = (span - 1 - (padding - skipped)) / stride;
    return {before + ceil_div(padding - skipped, stride) + 1, before, skipped};
  }
};

// To skip as many outputs as the padding takes the fewest taps. To skip none may take one more, but
// then no pass over the result has to crop it, and what follows runs in the epilogue.
std::vector<Phases> choose_phases(const Window& window, const Shape& spans, const Shape& spatial,
                                  Expr inputs) {
  constexpr int64_t kProductsWorthAPass = 192;  // For each result.
  std::vector<Phases> cropped, whole;
  for (size_t k = 0; k < spans.size(); k++) {
    const int64_t stride = window.stride[k], padding = window.padding[k];
    cropped.push_back(Phases::of(spans[k], stride, padding, padding));
    whole.push_back(Phases::of(spans[k], stride, padding, 0));
  }
  auto products = [&](const std::vector<Phases>& axes) {
    return (numel(mapped(axes, std::mem_fn(&Phases::taps))) * inputs).hint();
  };
  bool needs_no_crop = true;
  for (size_t k = 0; k < spans.size(); k++) {
    if (!provably_le(0, whole[k].padding)) return cropped;
    needs_no_crop &= spatial[k] % window.stride[k] == 0;
  }
  const int64_t allowance = needs_no_crop ? kProductsWorthAPass : 0;
  return products(whole) <= products(cropped) + allowance ? whole : cropped;
}

// The phases are computed as channels, then interleaved.
Val transposed(const Call& c, Val x, Val w, Val bias, const Window& window) {
  const int64_t n = w.rank() - 2, groups = window.groups;
  const Ints extra = c["output_padding"].integers(n);
  const Shape phases(window.stride.begin(), window.stride.end());
  const Expr inputs = w.size(0) / groups, outputs = w.size(1);
  Shape spans, spatial;
  for (int64_t k = 0; k < n; ++k) {
    spans.push_back((w.size(k + 2) - 1) * window.dilation[k] + 1);
    spatial.push_back((x.size(k + 2) - 1) * phases[k] + spans[k] - 2 * window.padding[k] +
                      extra[k]);
    c.builder().require_le(1, spatial[k], "a transposed convolution's result is not empty");
  }
  const std::vector<Phases> axes = choose_phases(window, spans, spatial, inputs);
  Shape taps, steps;
  Window plain{Ints(n, 1), {}, Ints(n, 1), groups};
  for (int64_t k = 0; k < n; ++k) {
    // Without phases there is no need to spell out the dilation.
    if (phases[k] == 1) plain.dilation[k] = window.dilation[k];
    taps.push_back(phases[k] == 1 ? w.size(k + 2) : axes[k].taps);
    plain.padding.push_back(Arg(axes[k].padding).integer());
    steps.push_back(ceil_div(spatial[k] + axes[k].skipped, phases[k]));
  }

  const Shape channels = joined(joined({groups}, phases), {outputs});
  const Shape spread = joined(joined(channels, taps), {inputs});
  const Index i = axes_of(spread);
  Index tap{i[0] * inputs + i.back(), i[n + 1]};
  for (int64_t k = 0; k < n; ++k) {
    // Where the tap lies in the dilated filter. A place between two weights is sent past the end.
    const Expr place = (axes[k].padding - i[n + 2 + k] * plain.dilation[k]) * phases[k] + i[1 + k] +
                       window.padding[k] - axes[k].skipped;
    const int64_t gap = window.dilation[k];
    tap.push_back(place / gap + place % gap * (w.size(k + 2) + phases[k]));
  }
  // A phase that has fewer taps than the others has gaps in their place.
  Builder& b = c.builder();
  Val kernel = w.padded_view(spread, tap, 0);
  const bool has_gaps = is_float(w.dtype()) && !std::ranges::equal(tap, w.shape(), provably_within);
  if (has_gaps) kernel = {b, b.pad_with_gaps(w.node(), spread, tap)};
  kernel = kernel.reshape(joined(joined({numel(channels)}, taps), {inputs}));
  if (bias) bias = bias.view(channels, {i[0] * outputs + i[n + 1]}).flat();
  Val y = conv(c, channels_last(x), kernel, bias, plain, steps);
  if (has_gaps && y.node()->op == Op::conv) {
    Node marked = *y.node();
    marked.gaps = true;
    y = {b, b.add_node(std::move(marked))};
  }

  const Shape shape = joined(joined({x.size(0)}, spatial), {outputs * groups});
  const Index j = axes_of(shape);
  const Index group_and_output = unflatten(j.back(), {groups, outputs});
  Index source{j[0]}, channel{group_and_output[0]};
  for (int64_t k = 0; k < n; ++k) {
    source.push_back((j[1 + k] + axes[k].skipped) / phases[k]);
    channel.push_back((j[1 + k] + axes[k].skipped) % phases[k]);
  }
  return y.view(shape, joined(source, {flatten(joined(channel, {group_and_output[1]}), channels)}));
}

Val convolution(const Call& c, bool is_transposed) {
  const Val given = c.as(c[0], c.dtype()), w = c.as(c[1], c.dtype());
  const Val bias = c[2] ? c.as(c[2], c.dtype()) : Val();
  const int64_t n = w.rank() - 2;
  const bool has_batch = given.rank() == w.rank();
  const Val x = has_batch ? given : given.unsqueeze(0);
  auto window = [&]() -> Window {
    return {c["stride"].integers(n),
            c["padding"].get<std::string>() ? Ints(n) : c["padding"].integers(n),
            c["dilation"].integers(n), c["groups"].integer()};
  };
  const Val y = (is_transposed            ? transposed(c, x, w, bias, window())
                 : has_constant_window(c) ? forward(c, x, w, bias, window())
                                          : of_patches(c, x, w, bias))
                    .move_axis(n + 1, 1);
  return has_batch ? y : y.squeeze({0});
}

}  // namespace

void add_convolutions(Rules& rules) {
  rules.add("conv1d conv2d conv3d convolution _convolution _convolution_mode",
            [](const Call& c) { return convolution(c, c["transposed"].flag()); });
  rules.add("conv_transpose1d conv_transpose2d conv_transpose3d",
            [](const Call& c) { return convolution(c, true); });
}

}  // namespace kiln::aten
