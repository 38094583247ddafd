// wgmma, as "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX ISA lays it out.
// Each warp computes its own 16 rows. Sums are float32's, also those of e4m3.
#include <algorithm>
#include <cstring>

#include "fibers.h"

namespace emulator {
namespace {

constexpr int kMostColumns = 256, kMostDepth = 32;

struct Issued : Wgmma {
  Word a_words[4];
};

struct Descriptor {
  explicit Descriptor(unsigned long long bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        row_bytes(256 >> (bits >> 62)) {
    if (bits >> 62 == 0) trap("only descriptors of swizzled rows are emulated");
  }

  // Unpacks `bytes` of a row from `offset` on.
  void read(int row, int offset, int bytes, Element element, float* to) const {
    const Word rank = shared_address(shared_memory()) & ~Word{0xffffff};
    const Word first = rank + start + row / 8 * stride + row % 8 * row_bytes + offset;
    for (int k = 0; k < bytes; k += 16) {
      const auto* words =
          reinterpret_cast<const Word*>(shared_at(swizzled(first + k, row_bytes), 16));
      for (int i = 0; i < 4; i++) to += unpack(words[i], element, to);
    }
  }

  Word start, leading, stride, row_bytes;
};

// Gives the depth.
int gather_a(const Issued* const* lanes, float (&a)[16][kMostDepth]) {
  const Issued& x = *lanes[0];
  const int per_word = unpack(0, x.element, a[0]);
  for (int lane = 0; x.a_registers && lane < kWarp; lane++) {
    const Issued& own = *lanes[lane];
    if (!std::equal(own.a_words, own.a_words + 4, own.a_registers))
      trap("registers change while wgmma reads them");
    for (int r = 0; r < 4; r++)
      unpack(own.a_words[r], x.element,
             &a[lane / 4 + r % 2 * 8][(lane % 4 + r / 2 * 4) * per_word]);
  }
  for (int row = 0; !x.a_registers && row < 16; row++)
    Descriptor(x.a).read(static_cast<int>(threadIdx.x / kWarp % 4 * 16) + row, 0, 32, x.element,
                         a[row]);
  if (x.selector < 0) return 8 * per_word;
  for (int row = 0; row < 16; row++) {
    float dense[kMostDepth] = {};
    for (int k = 0; k < 16; k++) {
      const Word positions = lanes[row % 8 * 4 + x.selector * 2 + k / 8]->positions;
      dense[k / 2 * 4 + (positions >> (row / 8 * 16 + k % 8 * 2) & 3)] = a[row][k];
    }
    std::memcpy(a[row], dense, sizeof dense);
  }
  return kMostDepth;
}

void gather_b(const Issued& x, int depth, float (&b)[kMostDepth][kMostColumns]) {
  const Descriptor from(x.b);
  for (int k = 0; x.transposes_b && k < depth; k++)
    for (int n = 0; n < x.columns; n += 8)
      from.read(k, static_cast<int>(n / 64 * from.leading) + n % 64 * 2, 16, x.element, &b[k][n]);
  for (int n = 0; !x.transposes_b && n < x.columns; n++) {
    float column[kMostDepth];
    from.read(n, 0, x.selector < 0 ? 32 : 64, x.element, column);
    for (int k = 0; k < depth; k++) b[k][n] = column[k];
  }
}

void multiply(const Issued* const* lanes) {
  const Issued& x = *lanes[0];
  static float a[16][kMostDepth], b[kMostDepth][kMostColumns];
  const int depth = gather_a(lanes, a);
  gather_b(x, depth, b);
  for (int row = 0; row < 16; row++) {
    float sums[kMostColumns];
    for (int n = 0; n < x.columns; n += 8) {
      float eight[8] = {};
      for (int k = 0; k < depth; k++)
        for (int i = 0; i < 8; i++) eight[i] += a[row][k] * b[k][n + i];
      std::memcpy(sums + n, eight, sizeof eight);
    }
    auto add = [&]<class T>(T) {
      for (int n = 0; n < x.columns; n++) {
        T& d = static_cast<T*>(lanes[row % 8 * 4 + n % 8 / 2]->d)[n / 8 * 4 + row / 8 * 2 + n % 2];
        d = (x.adds ? d : 0) + static_cast<T>(sums[n]);
      }
    };
    x.element == Element::s8 ? add(0) : add(0.F);
  }
}

struct Wait {
  Groups<Issued>& groups;
  int pending;
};

void complete(Wait* const* lanes) {
  while (std::ssize(lanes[0]->groups) > lanes[0]->pending + 1) {
    for (size_t i = 0; i < lanes[0]->groups.front().size(); i++) {
      const Issued* each[kWarp];
      for (int k = 0; k < kWarp; k++) each[k] = &lanes[k]->groups.front().at(i);
      multiply(each);
    }
    for (int k = 0; k < kWarp; k++) lanes[k]->groups.pop_front();
  }
}

}  // namespace

void wgmma(const Wgmma& instruction) {
  Issued& x = own_groups<Issued>().back().emplace_back(Issued{instruction, {}});
  if (x.a_registers) std::copy_n(x.a_registers, 4, x.a_words);
}

void mma_commit() { own_groups<Issued>().emplace_back(); }
void mma_wait(int pending) { meet<Wait, complete>({own_groups<Issued>(), pending}); }

}  // namespace emulator
