#include "host/arrays.h"

#include <Eigen/Core>
#include <numbers>

#include "host/float8.h"

namespace kiln::host {
namespace {

template <class F>
void with_storage_type(DType dtype, F&& f) {
  // clang-format off
  switch (dtype) {
    case DType::b8: case DType::u8: return f(uint8_t{}, int64_t{});
    case DType::i8: return f(int8_t{}, int64_t{});
    case DType::i16: return f(int16_t{}, int64_t{});
    case DType::i32: return f(int32_t{}, int64_t{});
    case DType::i64: return f(int64_t{}, int64_t{});
    case DType::f16: return f(Eigen::half{}, float{});
    case DType::bf16: return f(Eigen::bfloat16{}, float{});
    case DType::f32: return f(float{}, float{});
    case DType::f64: return f(double{}, double{});
    case DType::e4m3: return f(Float8<3>{}, float{});
    case DType::e5m2: return f(Float8<2>{}, float{});
  }
  // clang-format on
}

// Rounds or wraps values that are held in a wider type than `dtype`.
void confine(DType dtype, void* values, int64_t count) {
  with_storage_type(dtype, [&]<class S, class T>(S, T) {
    T* x = static_cast<T*>(values);
    if constexpr (!std::is_same_v<S, T>)
      for (int64_t i = 0; i < count; i++) x[i] = static_cast<T>(static_cast<S>(x[i]));
  });
}

template <class T>
T combined(Fn fn, T a, T b) {
  if (fn == Fn::add) return a + b;
  if (fn == Fn::mul) return a * b;
  return std::isnan(a) || (fn == Fn::min ? a < b : a > b) ? a : b;
}

// The arrays of one map. For a function of one operand, `first` and `last` are the same.
template <class T>
struct Arrays {
  const T *first, *last;
  void* result;
  int64_t count;

  // Sets each result to f(a) or f(a, b). Gives true, to say that the function is known.
  template <class Result = T, class F>
  bool apply(F f) const {
    const T *a = first, *b = last;
    auto* to = static_cast<Result*>(result);
    for (int64_t i = 0, end = count; i < end; i++) {
      if constexpr (std::invocable<F, T>) {
        to[i] = f(a[i]);
      } else {
        to[i] = f(a[i], b[i]);
      }
    }
    return true;
  }
};

// clang-format off
template <class T>
bool map_any(Fn fn, const Arrays<T>& x) {
  switch (fn) {
    case Fn::eq: return x.template apply<int64_t>(std::equal_to<T>());
    case Fn::ne: return x.template apply<int64_t>(std::not_equal_to<T>());
    case Fn::lt: return x.template apply<int64_t>(std::less<T>());
    case Fn::le: return x.template apply<int64_t>(std::less_equal<T>());
    case Fn::neg: return x.apply([](T a) { return -a; });
    case Fn::abs: return x.apply([](T a) { return std::abs(a); });
    case Fn::add: return x.apply([](T a, T b) { return a + b; });
    case Fn::sub: return x.apply([](T a, T b) { return a - b; });
    case Fn::mul: return x.apply([](T a, T b) { return a * b; });
    case Fn::min: return x.apply([](T a, T b) { return combined(Fn::min, a, b); });
    case Fn::max: return x.apply([](T a, T b) { return combined(Fn::max, a, b); });
    default: return false;
  }
}

template <std::floating_point T>
T gelu(T a) { return a / 2 * (1 + std::erf(a * (std::numbers::sqrt2_v<T> / 2))); }

template <std::floating_point T>
bool map_typed(Fn fn, DType, const Arrays<T>& x) {
  switch (fn) {
    case Fn::sqrt: return x.apply([](T a) { return std::sqrt(a); });
    case Fn::exp: return x.apply([](T a) { return std::exp(a); });
    case Fn::exp2: return x.apply([](T a) { return std::exp2(a); });
    case Fn::expm1: return x.apply([](T a) { return std::expm1(a); });
    case Fn::log: return x.apply([](T a) { return std::log(a); });
    case Fn::log2: return x.apply([](T a) { return std::log2(a); });
    case Fn::log10: return x.apply([](T a) { return std::log10(a); });
    case Fn::log1p: return x.apply([](T a) { return std::log1p(a); });
    case Fn::sin: return x.apply([](T a) { return std::sin(a); });
    case Fn::cos: return x.apply([](T a) { return std::cos(a); });
    case Fn::tan: return x.apply([](T a) { return std::tan(a); });
    case Fn::asin: return x.apply([](T a) { return std::asin(a); });
    case Fn::acos: return x.apply([](T a) { return std::acos(a); });
    case Fn::atan: return x.apply([](T a) { return std::atan(a); });
    case Fn::sinh: return x.apply([](T a) { return std::sinh(a); });
    case Fn::cosh: return x.apply([](T a) { return std::cosh(a); });
    case Fn::tanh: return x.apply([](T a) { return std::tanh(a); });
    case Fn::asinh: return x.apply([](T a) { return std::asinh(a); });
    case Fn::acosh: return x.apply([](T a) { return std::acosh(a); });
    case Fn::atanh: return x.apply([](T a) { return std::atanh(a); });
    case Fn::erf: return x.apply([](T a) { return std::erf(a); });
    case Fn::erfc: return x.apply([](T a) { return std::erfc(a); });
    case Fn::floor: return x.apply([](T a) { return std::floor(a); });
    case Fn::ceil: return x.apply([](T a) { return std::ceil(a); });
    case Fn::trunc: return x.apply([](T a) { return std::trunc(a); });
    case Fn::lgamma: return x.apply([](T a) { return std::lgamma(a); });
    case Fn::rsqrt: return x.apply([](T a) { return 1 / std::sqrt(a); });
    case Fn::sigmoid: return x.apply([](T a) { return 1 / (1 + std::exp(-a)); });
    case Fn::gelu: return x.apply([](T a) { return gelu(a); });
    case Fn::round: return x.apply([](T a) { return std::nearbyint(a); });
    case Fn::div: return x.apply([](T a, T b) { return a / b; });
    case Fn::rem: return x.apply([](T a, T b) { return std::fmod(a, b); });
    case Fn::pow: return x.apply([](T a, T b) { return std::pow(a, b); });
    case Fn::atan2: return x.apply([](T a, T b) { return std::atan2(a, b); });
    case Fn::copysign: return x.apply([](T a, T b) { return std::copysign(a, b); });
    case Fn::nextafter: return x.apply([](T a, T b) { return std::nextafter(a, b); });
    default: return false;
  }
}

bool map_typed(Fn fn, DType dtype, const Arrays<int64_t>& x) {
  using T = int64_t;
  const uint64_t bits = uint64_t{8} * byte_size(dtype);
  auto fits = [=](T shift) { return static_cast<uint64_t>(shift) < bits; };
  switch (fn) {
    case Fn::bit_not: return x.apply([=](T a) { return dtype == DType::b8 ? !a : ~a; });
    case Fn::bit_and: return x.apply([](T a, T b) { return a & b; });
    case Fn::bit_or: return x.apply([](T a, T b) { return a | b; });
    case Fn::bit_xor: return x.apply([](T a, T b) { return a ^ b; });
    case Fn::div: return x.apply([](T a, T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; });
    case Fn::rem: return x.apply([](T a, T b) { return b == 0 || b == -1 ? 0 : a % b; });
    case Fn::shl: return x.apply([=](T a, T b) { return fits(b) ? a << b : 0; });
    case Fn::shr: return x.apply([=](T a, T b) { return a >> (fits(b) ? b : 63); });
    default: return false;
  }
}
// clang-format on

}  // namespace

void map(Fn fn, DType dtype, const void* const* operands, void* result, int64_t count) {
  if (fn == Fn::bitcast) {
    // Only an i32 is held in more bits than it has.
    if (dtype == DType::f32) return load_run(DType::i32, operands[0], 0, result, count);
    return store_run(dtype, result, 0, operands[0], count);
  }
  with_register_type(dtype, [&]<class T>(T) {
    const T* last = static_cast<const T*>(operands[arity(fn) - 1]);
    if (fn == Fn::select) {
      const auto* condition = static_cast<const int64_t*>(operands[0]);
      const T* chosen = static_cast<const T*>(operands[1]);
      for (int64_t i = 0; i < count; i++)
        static_cast<T*>(result)[i] = condition[i] ? chosen[i] : last[i];
      return;
    }
    const Arrays<T> arrays{static_cast<const T*>(operands[0]), last, result, count};
    const bool known = map_any(fn, arrays) || map_typed(fn, dtype, arrays);
    ensure(known, "{} does not take {}", name_of(fn), dtype);
    if (is_comparison(fn) || is_float(dtype)) return;
    cast(DType::i64, dtype, result, result, count);
  });
}

void cast(DType from, DType to, const void* operand, void* result, int64_t count) {
  with_register_type(from, [&]<class From>(From) {
    with_register_type(to, [&]<class To>(To) {
      const From* x = static_cast<const From*>(operand);
      To* y = static_cast<To*>(result);
      if (to == DType::b8) {
        for (int64_t i = 0; i < count; i++) y[i] = x[i] != 0;
      } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
        for (int64_t i = 0; i < count; i++)
          y[i] = std::abs(x[i]) < 0x1p63 ? static_cast<To>(x[i]) : INT64_MIN;
      } else {
        for (int64_t i = 0; i < count; i++) y[i] = static_cast<To>(x[i]);
      }
    });
  });
  confine(to, result, count);
}

void quantize(DType to, const void* operand, void* result, int64_t count) {
  const auto* x = static_cast<const float*>(operand);
  const float low = to == DType::u8 ? 0 : -128, high = low + 255;
  for (int64_t i = 0; i < count; i++) {
    if (to == DType::e4m3) {
      static_cast<float*>(result)[i] =
          static_cast<float>(Float8<3>(std::clamp(x[i], -448.F, 448.F)));
    } else {
      static_cast<int64_t*>(result)[i] =
          std::isnan(x[i]) ? 0 : std::lrint(std::clamp(x[i], low, high));
    }
  }
}

void load(DType dtype, const void* memory, const int64_t* at, const int64_t* guard, void* result,
          int64_t count) {
  with_storage_type(dtype, [&]<class S, class T>(S, T) {
    for (int64_t i = 0; i < count; i++)
      static_cast<T*>(result)[i] =
          !guard || guard[i] ? static_cast<T>(static_cast<const S*>(memory)[at[i]]) : 0;
  });
}

void store(DType dtype, void* memory, const int64_t* at, const int64_t* guard, Fn combine,
           const void* values, int64_t count) {
  with_storage_type(dtype, [&]<class S, class T>(S, T) {
    for (int64_t i = 0; i < count; i++) {
      if (guard && !guard[i]) continue;
      S& place = static_cast<S*>(memory)[at[i]];
      T value = static_cast<const T*>(values)[i];
      if (combine != Fn::none) value = combined(combine, static_cast<T>(place), value);
      place = static_cast<S>(dtype == DType::b8 ? value != 0 : value);
    }
  });
}

void load_run(DType dtype, const void* memory, int64_t first, void* result, int64_t count) {
  with_storage_type(dtype, [&]<class S, class T>(S, T) {
    for (int64_t i = 0; i < count; i++)
      static_cast<T*>(result)[i] = static_cast<T>(static_cast<const S*>(memory)[first + i]);
  });
}

void store_run(DType dtype, void* memory, int64_t first, const void* values, int64_t count) {
  with_storage_type(dtype, [&]<class S, class T>(S, T) {
    for (int64_t i = 0; i < count; i++)
      static_cast<S*>(memory)[first + i] = static_cast<S>(static_cast<const T*>(values)[i]);
  });
}

Partial start_reduction(Fn fn, DType dtype) {
  if (is_arg_reduction(fn)) return {};
  const Scalar identity = identity_of(fn, dtype);
  return is_float(dtype) ? Partial{.real = identity.real()}
                         : Partial{.integer = identity.integer()};
}

void reduce(Fn fn, DType dtype, const void* values, int64_t first, int64_t count,
            Partial& partial) {
  auto run = [&]<class T, class Total>(const T* x, Total& kept) {
    Total total = kept;
    if (!is_arg_reduction(fn)) {
      for (int64_t i = 0; i < count; i++) total = combined<Total>(fn, total, x[i]);
    } else {
      for (int64_t i = 0; i < count; i++) {
        const bool better = fn == Fn::argmin ? !(x[i] >= total) : !(x[i] <= total);
        if (partial.seen + i > 0 && (std::isnan(total) || !better)) continue;
        total = x[i];
        partial.position = partial.seen + i;
      }
    }
    kept = total;
    partial.seen += count;
  };
  with_register_type(dtype, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>) {
      run(static_cast<const T*>(values) + first, partial.integer);
    } else {
      run(static_cast<const T*>(values) + first, partial.real);
    }
  });
}

void finish_reduction(Fn fn, DType dtype, const Partial& partial, void* result, int64_t at) {
  if (is_arg_reduction(fn)) {
    static_cast<int64_t*>(result)[at] = partial.position;
  } else if (!is_float(dtype)) {
    cast(DType::i64, dtype, &partial.integer, static_cast<int64_t*>(result) + at, 1);
  } else {
    with_register_type(
        dtype, [&]<class T>(T) { static_cast<T*>(result)[at] = static_cast<T>(partial.real); });
  }
}

}  // namespace kiln::host
