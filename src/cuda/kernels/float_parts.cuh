// A float32 as the exact sum of three bfloat16 parts, which tensor cores can multiply.
#pragma once

constexpr int kParts = 3;
// A float is first multiplied by this, so that no part of any float is subnormal. One of 2^104 or
// more then has parts that are not finite, just as infinity and NaN have.
constexpr float kScaleOfParts = 0x1p24f;
constexpr float kUnitOfProducts = 1 / kScaleOfParts / kScaleOfParts;

// Each word has a part of both floats. The largest parts come first.
struct PairOfParts {
  u32 words[kParts];

  PairOfParts(float low, float high) {
    low *= kScaleOfParts, high *= kScaleOfParts;
    EACH(part, kParts - 1) {
      words[part] = pack(low, high, bf16{});
      low -= bit_cast<float>(words[part] << 16);
      high -= bit_cast<float>(words[part] & 0xffff0000);
    }
    // What is left has 8 bits at most.
    words[kParts - 1] = permute(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
  }
};

// The products of parts that are summed, from the smallest up, since tensor cores truncate after
// each instruction. The three that are left out come to 2^-24 of the whole at most.
constexpr int kProducts = 6;
constexpr int left_part(int product) { return 0x001012 >> 4 * product & 3; }
constexpr int right_part(int product) { return 0x010210 >> 4 * product & 3; }
