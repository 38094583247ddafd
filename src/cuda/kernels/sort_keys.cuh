// What sorts compare in the place of their elements. The generator defines T, DESCENDING and x_at.
#pragma once

using Key = Choose<sizeof(T) == 8, u64, u32>::Type;

// The position breaks ties, so no two items are equal and the order is stable.
struct alignas(2 * sizeof(Key)) Item {
  Key at, key;
  // With || and &&, the compiler would branch.
  bool operator<(const Item& other) const {
    return (key < other.key) | ((key == other.key) & (at < other.at));
  }
};

// Maps a number to an unsigned key of the same order, with every NaN last.
template <class Number>
Key key_of(Number x) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (kIsReal<Number>) {
    return x != x ? ~Key(0) : x < 0 ? ~bit_cast<Key>(x) : bit_cast<Key>(x) | kSign;
  } else {
    return Key(x) ^ kSign;
  }
}

// The smallest key comes first.
inline Key key_at(const Args& a, Index before, Index along, Index after) {
  const Key key = key_of(widen(*x_at(a, before, along, after)));
  return DESCENDING ? ~key : key;
}
