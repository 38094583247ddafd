// The instructions up to sm_89 that plain C++ cannot stand in for.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "fibers.h"

namespace emulator {
namespace {

struct Product {
  float* d;
  const Word* a;
  Word b[2];
  Element element;
};

// The layouts are those of "Matrix Fragments for mma.m16n8k16", ".m16n8k8" and ".m16n8k32" in the
// PTX ISA.
void multiply(Product* const* lanes) {
  float a[16][32], b[8][32];
  const int per_word = unpack(0, lanes[0]->element, a[0]), depth = 8 * per_word;
  for (int lane = 0; lane < kWarp; lane++) {
    const Product& x = *lanes[lane];
    const int group = lane / 4, k = lane % 4 * per_word;
    for (int r = 0; r < 4; r++)
      unpack(x.a[r], x.element, &a[group + r % 2 * 8][k + r / 2 * depth / 2]);
    for (int r = 0; r < 2; r++) unpack(x.b[r], x.element, &b[group][k + r * depth / 2]);
  }
  for (int lane = 0; lane < kWarp; lane++) {
    for (int r = 0; r < 4; r++) {
      const float *row = a[lane / 4 + r / 2 * 8], *column = b[lane % 4 * 2 + r % 2];
      for (int k = 0; k < depth; k++) lanes[lane]->d[r] += row[k] * column[k];
      if (lanes[0]->element != Element::e4m3) continue;
      float& sum = lanes[lane]->d[r];  // Ada keeps 13 bits of its mantissa.
      sum = std::bit_cast<float>(std::bit_cast<Word>(sum) & ~Word{0x3ff});
    }
  }
}

struct Matrices {
  Word* words;
  uint16_t* row;
  int count;
  bool transposes, stores;
};

void move_matrices(Matrices* const* lanes) {
  for (int lane = 0; lane < kWarp; lane++) {
    const Matrices& x = *lanes[lane];
    for (int i = 0; i < 2 * x.count; i++) {
      int row = lane / 4, column = lane % 4 * 2 + i % 2;
      if (x.transposes) std::swap(row, column);
      void* in_memory = lanes[i / 2 * 8 + row]->row + column;
      void* in_register = reinterpret_cast<uint16_t*>(x.words) + i;
      x.stores ? std::memcpy(in_memory, in_register, 2) : std::memcpy(in_register, in_memory, 2);
    }
  }
}

struct Exchange {
  Word given;
  int lane;
  Word* result;
};

void pass_words(Exchange* const* lanes) {
  for (int k = 0; k < kWarp; k++) *lanes[k]->result = lanes[lanes[k]->lane]->given;
}

void count_votes(Exchange* const* lanes) {
  Word votes = 0;
  for (int k = 0; k < kWarp; k++) votes |= lanes[k]->given << k;
  for (int k = 0; k < kWarp; k++) *lanes[k]->result = votes;
}

struct Copy {
  void* to;
  int bytes;
  std::array<char, 16> data;
};

}  // namespace

int unpack(Word word, Element element, float* to) {
  if (element == Element::tf32) {
    to[0] = std::bit_cast<float>(word & 0xffffe000);
    return 1;
  }
  if (element == Element::s8 || element == Element::e4m3) {
    for (int k = 0; k < 4; k++) {
      const auto code = static_cast<int8_t>(word >> 8 * k);
      to[k] = element == Element::s8 ? static_cast<float>(code) : from_e4m3(code);
    }
    return 4;
  }
  for (int k : {0, 1}) {
    const Word bits = word >> 16 * k & 0xffff;
    to[k] = element == Element::f16 ? from_half(bits) : std::bit_cast<float>(bits << 16);
  }
  return 2;
}

Word shuffle(Word word, int lane) {
  meet<Exchange, pass_words>({word, lane, &word});
  return word;
}

Word ballot(bool vote) {
  Word votes = 0;
  meet<Exchange, count_votes>({vote, 0, &votes});
  return votes;
}

void load_matrices(Word* x, const void* row, bool transpose) {
  check_shared(row, 16);
  meet<Matrices, move_matrices>(
      {x, static_cast<uint16_t*>(const_cast<void*>(row)), 4, transpose, false});
}

void store_matrices(Word* x, void* row, bool transpose) {
  if (threadIdx.x % kWarp < 16) check_shared(row, 16);
  meet<Matrices, move_matrices>({x, static_cast<uint16_t*>(row), 2, transpose, true});
}

void mma(float* d, const Word* a, Word b0, Word b1, Element element) {
  meet<Product, multiply>({d, a, {b0, b1}, element});
}

void copy_async(void* to, const void* from, int bytes, bool valid) {
  check_shared(to, bytes);
  if (valid && reinterpret_cast<size_t>(from) % bytes) trap("cp.async from a misaligned address");
  Copy& copy = own_groups<Copy>().back().emplace_back(Copy{to, bytes, {}});
  if (valid) std::memcpy(copy.data.data(), from, bytes);
  std::memset(to, kPoison, bytes);
}

void commit_copies() { own_groups<Copy>().emplace_back(); }
void forget_copies() { own_groups<Copy>().assign(1, {}); }

void wait_for_copies(int pending) {
  for (auto& groups = own_groups<Copy>(); std::ssize(groups) > pending + 1; groups.pop_front())
    for (const Copy& copy : groups.front()) std::memcpy(copy.to, copy.data.data(), copy.bytes);
}

float from_half(unsigned short bits) {
  static const auto table = [] {
    std::vector<float> all(1 << 16);
    for (int k = 0; k < 1 << 16; k++) all[k] = std::bit_cast<_Float16>(static_cast<uint16_t>(k));
    return all;
  }();
  return table[bits];
}
unsigned short to_half(float x) { return std::bit_cast<unsigned short>(static_cast<_Float16>(x)); }

float from_e4m3(unsigned char code) {
  return code % 128 == 127 ? NAN : from_half((code & 128) << 8 | (code & 127) << 7) * 256;
}
unsigned char to_e4m3(float x) {
  if (std::isnan(x)) return 127;
  const float size = std::min(std::abs(x), 448.F);
  const int exponent = std::max(std::ilogb(size), -6);
  const auto eighths = static_cast<int>(std::rint(std::ldexp(size, 3 - exponent)));
  return std::signbit(x) * 128 + (exponent + 6) * 8 + eighths;
}

}  // namespace emulator
