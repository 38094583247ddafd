// Operations on runs of values. A value is held as a float, a double, or an int64_t for all
// integer types and bool.
#pragma once

#include "ir/graph.h"

namespace kiln::host {

// Calls f with a value of the C++ type that holds `dtype`.
template <class F>
decltype(auto) with_register_type(DType dtype, F&& f) {
  if (!is_float(dtype)) return f(int64_t{});
  if (dtype == DType::f64) return f(double{});
  return f(float{});
}

// `dtype` is that of the last operand.
void map(Fn fn, DType dtype, const void* const* operands, void* result, int64_t count);
void cast(DType from, DType to, const void* operand, void* result, int64_t count);
// From float32, as a cast that quantizes.
void quantize(DType to, const void* operand, void* result, int64_t count);

// Where `guard` is given and holds 0, memory is left alone, and a load gives 0.
void load(DType dtype, const void* memory, const int64_t* at, const int64_t* guard, void* result,
          int64_t count);
void store(DType dtype, void* memory, const int64_t* at, const int64_t* guard, Fn combine,
           const void* values, int64_t count);
// The elements memory[first], memory[first + 1], ...
void load_run(DType dtype, const void* memory, int64_t first, void* result, int64_t count);
void store_run(DType dtype, void* memory, int64_t first, const void* values, int64_t count);

// A reduction under way. Sums of floats are kept in double precision.
struct Partial {
  double real = 0;
  int64_t integer = 0, position = 0, seen = 0;
};
Partial start_reduction(Fn fn, DType dtype);
void reduce(Fn fn, DType dtype, const void* values, int64_t first, int64_t count, Partial& partial);
void finish_reduction(Fn fn, DType dtype, const Partial& partial, void* result, int64_t at);

}  // namespace kiln::host
