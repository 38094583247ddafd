// The ops that take a whole line at a time, on the CPU: scan, sort, FFT and NMS.
#include <complex>
#include <unsupported/Eigen/FFT>

#include "base/parallel.h"
#include "host/tensor.h"

namespace kiln::host {
namespace {

// Of [before, along, after].
int64_t place(const Tensor& x, int64_t line, int64_t i) {
  return line / x.shape[2] * x.strides[0] + i * x.strides[1] + line % x.shape[2];
}

template <class T>
void sort_line(const Tensor& x, const Tensor& y, int64_t line, bool descending) {
  std::vector<T> keys(x.shape[1]);
  for (int64_t i = 0; i < x.shape[1]; i++)
    load_run(x.dtype, x.data, place(x, line, i), &keys[i], 1);
  auto less = [](T a, T b) { return a < b || (!std::isnan(a) && std::isnan(b)); };
  Ints order = sequence(0, x.shape[1]);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
    return descending ? less(keys[b], keys[a]) : less(keys[a], keys[b]);
  });
  for (int64_t i = 0; i < y.shape[1]; i++)
    store_run(y.dtype, y.data, place(y, line, i), &order[i], 1);
}

template <class T>
void transform(const Tensor& x, const Tensor& y) {
  const int64_t length = x.shape[1];
  Eigen::FFT<double> fft;
  std::vector<std::complex<double>> from(length), to(length);
  for (int64_t line = 0; line < x.shape[0]; line++) {
    std::copy_n(reinterpret_cast<const std::complex<T>*>(x.data) + line * length, length,
                from.begin());
    // Eigen 3.4 crashes on a length of 1.
    if (length > 1) fft.fwd(to.data(), from.data(), length);
    std::ranges::transform(length > 1 ? to : from,
                           reinterpret_cast<std::complex<T>*>(y.data) + line * length,
                           [](std::complex<double> z) { return std::complex<T>(z); });
  }
}

template <class T>
void suppress(const Tensor& x, const Tensor& y, double threshold) {
  const std::vector<T> boxes = x.rows<T>(0, 0, x.shape[0]);
  auto overlap = [](const T* a, const T* b) {
    auto shared = [&](int k) {
      return std::max(T{0}, std::min(a[k + 2], b[k + 2]) - std::max(a[k], b[k]));
    };
    auto area = [](const T* box) { return (box[2] - box[0]) * (box[3] - box[1]); };
    const T both = shared(0) * shared(1);
    return both / (area(a) + area(b) - both);
  };
  std::vector<const T*> kept;
  for (int64_t i = 0; i < x.shape[0]; i++) {
    const T* box = &boxes[4 * i];
    const int64_t keeps =
        std::ranges::none_of(kept, [&](const T* other) { return overlap(other, box) > threshold; });
    if (keeps) kept.push_back(box);
    store_run(y.dtype, y.data, i, &keeps, 1);
  }
}

}  // namespace

void run_scan(const Job& job) {
  const Tensor x(job, Role::x), y(job, Role::result);
  for (int64_t line = 0; line < x.shape[0] * x.shape[2]; line++) {
    Partial partial = start_reduction(job.step.fn, x.dtype);
    for (int64_t i = 0; i < x.shape[1]; i++) {
      alignas(8) std::byte value[8];
      load_run(x.dtype, x.data, place(x, line, i), value, 1);
      reduce(job.step.fn, x.dtype, value, 0, 1, partial);
      finish_reduction(job.step.fn, x.dtype, partial, value, 0);
      store_run(y.dtype, y.data, place(y, line, i), value, 1);
    }
  }
}

void run_sort(const Job& job) {
  const Tensor x(job, Role::x), y(job, Role::result);
  parallel_for(x.shape[0] * x.shape[2], x.shape[1] > 4096 ? job.threads : 1, [&](int64_t line) {
    with_register_type(x.dtype,
                       [&]<class T>(T) { sort_line<T>(x, y, line, job.step.fn == Fn::max); });
  });
}

void run_call(const Job& job) {
  const Tensor x(job, Role::x), y(job, Role::result);
  const bool is_double = x.dtype == DType::f64;
  if (job.step.calls<Fft>()) return (is_double ? transform<double> : transform<float>)(x, y);
  (is_double ? suppress<double> : suppress<float>)(x, y, job.step.value.real());
}

}  // namespace kiln::host
