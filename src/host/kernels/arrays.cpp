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

#define EACH(name, expression)                                       \
  case Fn::name:                                                     \
    for (int64_t i = 0; i < count; i++) {                            \
      [[maybe_unused]] const T a = first[i], b = last[i];            \
      static_cast<decltype(result_type)*>(result)[i] = (expression); \
    }                                                                \
    return true
#define LIBM(name) EACH(name, std::name(a))

template <class T>
bool map_any(Fn fn, const T* first, const T* last, void* result, int64_t count) {
  if (is_comparison(fn)) {
    int64_t result_type{};
    switch (fn) {
      EACH(eq, a == b);
      EACH(ne, a != b);
      EACH(lt, a < b);
      default:
        EACH(le, a <= b);
    }
  }
  T result_type{};
  switch (fn) {
    EACH(neg, -a);
    EACH(abs, std::abs(a));
    EACH(add, a + b);
    EACH(sub, a - b);
    EACH(mul, a * b);
    EACH(min, combined(Fn::min, a, b));
    EACH(max, combined(Fn::max, a, b));
    default:
      return false;
  }
}

template <std::floating_point T>
bool map_typed(Fn fn, DType, const T* first, const T* last, void* result, int64_t count) {
  T result_type{};
  // clang-format off
  switch (fn) {
    LIBM(sqrt); LIBM(exp); LIBM(exp2); LIBM(expm1); LIBM(log); LIBM(log2); LIBM(log10);
    LIBM(log1p); LIBM(sin); LIBM(cos); LIBM(tan); LIBM(asin); LIBM(acos); LIBM(atan); LIBM(sinh);
    LIBM(cosh); LIBM(tanh); LIBM(asinh); LIBM(acosh); LIBM(atanh); LIBM(erf); LIBM(erfc);
    LIBM(floor); LIBM(ceil); LIBM(trunc); LIBM(lgamma);
    EACH(rsqrt, 1 / std::sqrt(a));
    EACH(sigmoid, 1 / (1 + std::exp(-a)));
    EACH(gelu, a / 2 * (1 + std::erf(a * (std::numbers::sqrt2_v<T> / 2))));
    EACH(round, std::nearbyint(a));
    EACH(div, a / b);
    EACH(rem, std::fmod(a, b));
    EACH(pow, std::pow(a, b));
    EACH(atan2, std::atan2(a, b));
    EACH(copysign, std::copysign(a, b));
    EACH(nextafter, std::nextafter(a, b));
    default: return false;
  }
  // clang-format on
}

bool map_typed(Fn fn, DType dtype, const int64_t* first, const int64_t* last, void* result,
               int64_t count) {
  using T = int64_t;
  T result_type{};
  const uint64_t bits = uint64_t{8} * byte_size(dtype);
  switch (fn) {
    EACH(bit_not, dtype == DType::b8 ? !a : ~a);
    EACH(bit_and, a & b);
    EACH(bit_or, a | b);
    EACH(bit_xor, a ^ b);
    EACH(div, b == 0 ? 0 : b == -1 ? -a : a / b);
    EACH(rem, b == 0 || b == -1 ? 0 : a % b);
    EACH(shl, static_cast<uint64_t>(b) < bits ? a << b : 0);
    EACH(shr, a >> (static_cast<uint64_t>(b) < bits ? b : 63));
    default:
      return false;
  }
}

#undef LIBM
#undef EACH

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
    const T* first = static_cast<const T*>(operands[0]);
    const bool known =
        map_any(fn, first, last, result, count) || map_typed(fn, dtype, first, last, result, count);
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
