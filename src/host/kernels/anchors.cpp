// Matmul, convolution and attention on the CPU.
#include <Eigen/Core>
#include <bit>

#include "base/parallel.h"
#include "host/tensor.h"
#include "ir/packed_weights.h"

namespace kiln::host {
namespace {

constexpr int64_t kTile = 256;

// a[rows, depth] times the transpose of b[columns, depth].
template <class T>
std::vector<T> multiply(const std::vector<T>& a, const std::vector<T>& b, int64_t rows,
                        int64_t columns, int64_t depth) {
  using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  std::vector<T> result(rows * columns);
  if constexpr (std::is_same_v<T, float>) {
    Eigen::Map<Matrix>(result.data(), rows, columns).noalias() =
        Eigen::Map<const Matrix>(a.data(), rows, depth) *
        Eigen::Map<const Matrix>(b.data(), columns, depth).transpose();
  } else {
    for (int64_t i = 0; i < rows * columns; i++) {
      const T* row = a.data() + i / columns * depth;
      result[i] = std::transform_reduce(row, row + depth, b.data() + i % columns * depth, T{});
    }
  }
  return result;
}

// The same for i8 held as floats, whose sums are exact over this much depth.
std::vector<float> multiply_codes(const std::vector<float>& a, const std::vector<float>& b,
                                  int64_t rows, int64_t columns, int64_t depth) {
  constexpr int64_t kExactDepth = 1024;
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  const Eigen::Map<const Matrix> x(a.data(), rows, depth), w(b.data(), columns, depth);
  std::vector<float> part(rows * columns);
  std::vector<double> total(part.size());
  for (int64_t k = 0; k < depth; k += kExactDepth) {
    const int64_t count = std::min(kExactDepth, depth - k);
    Eigen::Map<Matrix>(part.data(), rows, columns).noalias() =
        x.middleCols(k, count) * w.middleCols(k, count).transpose();
    for (size_t i = 0; i < part.size(); i++) total[i] += part[i];
  }
  return {total.begin(), total.end()};
}

// A gap in the filters was multiplied like any weight, which shows only if the sum is NaN.
template <class T>
void sum_again_without_gaps(std::vector<T>& sums, const std::vector<T>& a, const std::vector<T>& b,
                            int64_t columns, int64_t depth) {
  for (int64_t i = 0; i < std::ssize(sums); i++) {
    if (!std::isnan(sums[i])) continue;
    sums[i] = 0;
    for (int64_t k = 0; k < depth; k++) {
      const T weight = b[i % columns * depth + k];
      if (weight != 0 || !std::signbit(weight)) sums[i] += a[i / columns * depth + k] * weight;
    }
  }
}

// Dequantizes the weights of one column, which begin at the element `start` of w. `column` is its
// row of the group scales.
template <class T>
void decode_column(const Job& job, const Tensor& w, int64_t start, int64_t column, T* to) {
  const DType dtype = job.step.operand(Role::x).dtype;
  const int64_t depth = w.shape.back() * weights_per_element(dtype, w.dtype);
  if (w.dtype != DType::u8) w.load(start, to, depth);
  const auto* bytes = reinterpret_cast<const uint8_t*>(w.data) + start;
  for (int64_t k = 0; w.dtype == DType::u8 && k < depth; k++)
    to[k] = static_cast<T>(((bytes[k / 2] >> k % 2 * 4 & 15) ^ 8) - 8);
  if (!job.step.has_groups()) return;
  const Tensor groups(job, Role::group_scales);
  const int64_t size = depth / groups.shape[1];
  for (int64_t i = 0; i < groups.shape[1]; i++) {
    T terms[2] = {};
    groups.load(column * groups.strides[0] + i * groups.strides[1], terms, groups.shape[2]);
    for (T& weight : std::span(to + i * size, size)) weight = weight * terms[0] + terms[1];
  }
  cast(DType::f32, dtype, to, to, depth);
}

class Contraction {
 public:
  explicit Contraction(const Job& job)
      : job_(job),
        a_(job, Role::x),
        b_(job, Role::w),
        bias_(job, Role::bias),
        scale_(job, Role::scale),
        shape_(job.sizes(job.step.shape)) {
    for (size_t k = is_conv() ? 1 : 2; k + 1 < b_.shape.size(); k++) taps_ *= b_.shape[k];
  }

  template <class T>
  void run() const {
    const int64_t batches = is_conv() ? 1 : shape_[0], groups = job_.step.window.groups;
    const int64_t rows = job_.sizes(job_.step.loops[0].outer[0].extent) / batches;
    const int64_t columns = shape_.back() / groups,
                  depth = taps_ * b_.shape.back() * weights_per_element(a_.dtype, b_.dtype);
    const int64_t down = ceil_div(rows, kTile), across = ceil_div(columns, kTile);
    const int threads = job_.step.flops(job_.sizes) > 1e7 ? job_.threads : 1;
    parallel_for(batches * groups * down * across, threads, [&](int64_t t) {
      const int64_t part = t / across / down, row = t / across % down * kTile;
      const int64_t column = t % across * kTile;
      Tile tile{nullptr, row, std::min(kTile, rows - row), column,
                std::min(kTile, columns - column)};
      std::vector<T> a, b;
      if (is_conv()) {
        tile.first_column += part * columns;
        a = patches<T>(row, tile.rows, part);
        b = filters<T>(tile.first_column, tile.columns);
      } else {
        tile.first_row += part * rows;
        a = a_.rows<T>(part * a_.strides[0], row, tile.rows);
        b = job_.step.dequantizes() ? decoded<T>(column, tile.columns)
                                    : b_.rows<T>(part * b_.strides[0], column, tile.columns);
      }
      if (job_.step.is_sparse()) b = from_sparse_form<T>(column, tile.columns);
      std::vector<T> result;
      if constexpr (std::is_same_v<T, float>)
        if (a_.dtype == DType::i8) result = multiply_codes(a, b, tile.rows, tile.columns, depth);
      if (result.empty()) result = multiply(a, b, tile.rows, tile.columns, depth);
      if (job_.step.gaps) sum_again_without_gaps(result, a, b, tile.columns, depth);
      std::vector<T> bias(tile.columns, 0), scale(tile.columns, 1);
      for (auto [x, to] : {std::pair(&bias_, &bias), std::pair(&scale_, &scale)})
        if (x->data) load_run(x->dtype, x->data, tile.first_column, to->data(), tile.columns);
      for (T* y = result.data(); bias_.data && y != result.data() + result.size();)
        for (int64_t c = 0; c < tile.columns; c++, y++) *y = *y * scale[c] + bias[c];
      tile.values = result.data();
      run_epilogue(job_, tile);
    });
  }

 private:
  bool is_conv() const { return job_.step.op == Op::conv; }

  template <class T>
  std::vector<T> patches(int64_t first, int64_t count, int64_t group) const {
    const Window& w = job_.step.window;
    const int64_t channels = b_.shape.back();
    std::vector<T> result(count * taps_ * channels);
    for (int64_t i = 0; i < count * taps_; i++) {
      int64_t pixel = first + i / taps_, tap = i % taps_, start = group * channels;
      bool inside = true;
      for (size_t k = w.stride.size(); k > 0; pixel /= shape_[k], tap /= b_.shape[k], k--) {
        const int64_t at = pixel % shape_[k] * w.stride[k - 1] - w.padding[k - 1] +
                           tap % b_.shape[k] * w.dilation[k - 1];
        inside = inside && at >= 0 && at < a_.shape[k];
        start += at * a_.strides[k];
      }
      const int64_t run = a_.strides.back() == 1 ? channels : 1;
      start += pixel * a_.strides[0];
      for (int64_t c = 0; inside && c < channels; c += run)
        a_.load(start + c * a_.strides.back(), &result[i * channels + c], run);
    }
    return result;
  }

  template <class T>
  std::vector<T> filters(int64_t first, int64_t count) const {
    const int64_t channels = b_.shape.back();
    std::vector<T> result(count * taps_ * channels);
    for (int64_t i = 0; i < count * taps_; i++) {
      int64_t tap = i % taps_, start = (first + i / taps_) * b_.strides[0];
      for (size_t k = b_.shape.size() - 2; k > 0; tap /= b_.shape[k], k--)
        start += tap % b_.shape[k] * b_.strides[k];
      b_.load(start, result.data() + i * channels, channels);
    }
    return result;
  }

  template <class T>
  std::vector<T> decoded(int64_t first, int64_t count) const {
    const int64_t depth = a_.shape[2];
    std::vector<T> result(count * depth);
    for (int64_t r = 0; r < count; r++)
      decode_column(job_, b_, (first + r) * b_.strides[1], first + r, &result[r * depth]);
    return result;
  }

  // The dense form is there too, but this one is what a GPU may read.
  template <class T>
  std::vector<T> from_sparse_form(int64_t first, int64_t count) const {
    const Tensor values(job_, Role::sparse_values), positions(job_, Role::sparse_positions);
    const int64_t kept = values.shape[1];
    const std::vector<T> given = values.rows<T>(0, first, count);
    std::vector<T> result(2 * given.size());
    for (int64_t i = 0; i < count * kept; i++) {
      const auto [word, bit] = sparse_position(first + i / kept, i % kept, kept);
      result[i / 2 * 4 + (reinterpret_cast<const uint32_t*>(positions.data)[word] >> bit & 3)] =
          given[i];
    }
    return result;
  }

  const Job& job_;
  Tensor a_, b_, bias_, scale_;
  Ints shape_;
  int64_t taps_ = 1;
};

// The weights of these columns in one group of a grouped matmul.
std::vector<float> weights_of_group(const Job& job, int64_t group, int64_t first, int64_t count) {
  const Tensor w(job, Role::w);
  const int64_t depth = job.sizes(job.step.operand(Role::x).shape[2]);
  const int64_t columns = job.sizes(job.step.shape[2]);
  std::vector<float> result(count * depth);
  for (int64_t i = 0; i < count; i++) {
    int64_t column = first + i, start = group * w.strides[0];
    for (size_t k = w.shape.size() - 2; k > 0; column /= w.shape[k], k--)
      start += column % w.shape[k] * w.strides[k];
    float* const to = result.data() + i * depth;
    if (job.step.dequantizes()) {
      decode_column(job, w, start, group * columns + first + i, to);
    } else {
      const int64_t run = w.strides.back() == 1 ? depth : 1;
      for (int64_t k = 0; k < depth; k += run) w.load(start + k * w.strides.back(), to + k, run);
    }
  }
  return result;
}

void multiply_groups(const Job& job) {
  const Tensor x(job, Role::x), w(job, Role::w), offsets(job, Role::offsets);
  const int64_t rows = x.shape[1], columns = job.sizes(job.step.shape[2]), groups = w.shape[0];
  std::vector<std::pair<int64_t, Tile>> tiles;  // Each with its group.
  // One more group takes the rows that follow the last offset.
  for (int64_t group = 0, row = 0; group <= groups; group++) {
    const auto* ends = reinterpret_cast<const int32_t*>(offsets.data);
    const int64_t offset = group < groups ? ends[group * offsets.strides[0]] : rows;
    const int64_t end = std::clamp(offset, row, rows);
    for (; row < end; row = std::min(row + kTile, end))
      for (int64_t column = 0; column < columns; column += kTile)
        tiles.emplace_back(group, Tile{nullptr, row, std::min(kTile, end - row), column,
                                       std::min(kTile, columns - column)});
  }
  const int threads = job.step.flops(job.sizes) > 1e7 ? job.threads : 1;
  parallel_for(std::ssize(tiles), threads, [&](int64_t t) {
    auto [group, tile] = tiles[t];
    std::vector<float> result(tile.rows * tile.columns);
    if (group < groups)
      result = multiply(x.rows<float>(0, tile.first_row, tile.rows),
                        weights_of_group(job, group, tile.first_column, tile.columns), tile.rows,
                        tile.columns, x.shape[2]);
    tile.values = result.data();
    run_epilogue(job, tile);
  });
}

// What an element of a b8 or i32 mask makes of a score.
template <class T>
T masked(T score, int64_t element, DType dtype, bool spelled) {
  if (dtype == DType::b8) return element ? score : spelled ? -INFINITY : score - INFINITY;
  const auto number = std::bit_cast<float>(static_cast<int32_t>(element & ~1));
  return element & 1 ? number : score + number;
}

// Turns a row of scores into weights. Unless `spelled`, a row that sees nothing becomes zeros.
template <class T>
void softmax(std::span<T> scores, T sink, bool spelled) {
  T highest = sink;
  for (T s : scores) highest = s > highest || std::isnan(s) ? s : highest;
  if (highest == -INFINITY && !spelled) return std::ranges::fill(scores, 0), void();
  T sum = std::exp(sink - highest);
  for (T& s : scores) sum += s = std::exp(s - highest);
  for (T& s : scores) s /= sum;
}

template <class T>
void attend(const Job& job) {
  const Tensor q(job, Role::query), k(job, Role::key), v(job, Role::value), mask(job, Role::mask),
      spans(job, Role::spans), sinks(job, Role::sinks), out(job, Role::result);
  const auto cap = static_cast<T>(job.step.cap);
  const int64_t heads = q.shape[1], queries = q.shape[2], keys = k.shape[2], width = v.shape[3];
  const int64_t blocks = ceil_div(queries, kTile);
  parallel_for(q.shape[0] * heads * blocks, job.threads, [&](int64_t t) {
    const int64_t first = t % blocks * kTile, count = std::min(kTile, queries - first);
    auto start = [&](const Tensor& x) {
      return t / blocks / heads * x.strides[0] +
             t / blocks % heads / (heads / x.shape[1]) * x.strides[1];
    };
    std::vector<T> scores = multiply(q.rows<T>(start(q), first, count),
                                     k.rows<T>(start(k), 0, keys), count, keys, q.shape[3]);
    for (int64_t r = 0; r < count; r++) {
      const std::span<T> row(scores.data() + r * keys, keys);
      for (T& s : row) s *= static_cast<T>(job.step.value.real());
      if (cap != 0)
        for (T& s : row) s = cap * std::tanh(s / cap);
      const Ints span =
          spans.data ? spans.rows<int64_t>(start(spans), first + r, 1) : Ints{0, keys, 1};
      if (mask.data && span[2]) {
        with_register_type(mask.dtype, [&]<class M>(M) {
          const std::vector<M> m = mask.rows<M>(start(mask), first + r, 1);
          for (int64_t j = 0; j < keys; j++)
            if constexpr (std::is_integral_v<M>) {
              row[j] = masked(row[j], m[j], mask.dtype, job.step.spelled);
            } else {
              row[j] += m[j];
            }
        });
      }
      const int64_t end = job.step.causal ? std::min(span[1], first + r + 1) : span[1];
      for (int64_t j = 0; j < keys; j++)
        if (j < span[0] || j >= end) row[j] = -INFINITY;
      softmax<T>(row, sinks.data ? sinks.rows<T>(start(sinks), first + r, 1)[0] : -INFINITY,
                 job.step.spelled);
    }
    const std::vector<T> values = v.rows<T>(start(v), 0, keys);
    std::vector<T> across(values.size());
    for (int64_t i = 0; i < keys * width; i++) across[i % width * keys + i / width] = values[i];
    const std::vector<T> result = multiply(scores, across, count, width, keys);
    for (int64_t r = 0; r < count; r++)
      store_run(out.dtype, out.data, start(out) + (first + r) * out.strides[2], &result[r * width],
                width);
  });
}

}  // namespace

void run_contraction(const Job& job) {
  if (job.step.op == Op::grouped_matmul) return multiply_groups(job);
  with_register_type(job.step.dtype, [&]<class T>(T) { Contraction(job).run<T>(); });
}

void run_attention(const Job& job) {
  job.step.dtype == DType::f64 ? attend<double>(job) : attend<float>(job);
}

}  // namespace kiln::host
