// Element types.
#pragma once

#include <cstdint>

namespace kiln {

enum class DType : uint8_t { b8, u8, i8, i16, i32, i64, f16, bf16, f32, f64, e4m3, e5m2 };

constexpr bool is_float(DType t) { return t >= DType::f16; }
constexpr bool is_half(DType t) { return t == DType::f16 || t == DType::bf16; }
constexpr bool is_float8(DType t) { return t == DType::e4m3 || t == DType::e5m2; }
constexpr bool is_integer(DType t) { return t != DType::b8 && !is_float(t); }

// The type in which arithmetic is done: floats of 8 and 16 bits are only storage.
constexpr DType compute_type(DType t) { return is_half(t) || is_float8(t) ? DType::f32 : t; }

constexpr int byte_size(DType t) {
  constexpr int kSizes[] = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1};
  return kSizes[static_cast<int>(t)];
}

// As in the IR's text and in generated code: "f16".
constexpr const char* short_name(DType t) {
  constexpr const char* kNames[] = {"b8",  "u8",   "i8",  "i16", "i32",  "i64",
                                    "f16", "bf16", "f32", "f64", "e4m3", "e5m2"};
  return kNames[static_cast<int>(t)];
}

// As PyTorch and NumPy spell it: "float16".
constexpr const char* long_name(DType t) {
  constexpr const char* kNames[] = {"bool",    "uint8",   "int8",          "int16",
                                    "int32",   "int64",   "float16",       "bfloat16",
                                    "float32", "float64", "float8_e4m3fn", "float8_e5m2"};
  return kNames[static_cast<int>(t)];
}

constexpr DType kAllDTypes[] = {DType::b8,  DType::u8,  DType::i8,   DType::i16,
                                DType::i32, DType::i64, DType::f16,  DType::bf16,
                                DType::f32, DType::f64, DType::e4m3, DType::e5m2};

}  // namespace kiln
