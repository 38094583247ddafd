// Which rows and keys a block of an attention kernel works on.
//
// The heads that share a key head are worked on together: row r of a problem is query r / group of
// its head r % group. The generator defines:
//   T, HEAD, CAUSAL   the operands' type and last size, and the op's attribute
//   PARTS             neighbouring blocks that share out the columns of a large head
//   SPANS             whether the op has that operand
//   batches, key_heads, group, queries, keys; q_at, k_at, v_at, mask_at, span_at, result_at
#pragma once

// Whether some rows have far more keys than others. Those are mostly the last, so they go first.
constexpr bool kIsUneven = CAUSAL || SPANS;

// The block's columns of the values and the result.
constexpr int kColumns = HEAD / PARTS;
inline int first_column() { return blockIdx.x % PARTS * kColumns; }

struct KeyRange {
  Index begin, end;
};

template <class Combine>
Index fold_in_warp(Index x, Combine combine) {
  Index all[1] = {x};
  fold<1, 32>(all, nullptr, combine);
  return all[0];
}
inline Index least_in_warp(Index x) {
  return fold_in_warp(x, [](Index a, Index b) { return smaller(a, b); });
}
inline Index most_in_warp(Index x) {
  return fold_in_warp(x, [](Index a, Index b) { return larger(a, b); });
}

// A run of consecutive rows of one problem, which is a batch and a key head.
struct Run {
  Index problem, number;

  // For a kernel with one block for each run of `count` rows.
  static Run of_block(const Args& a, Index block, int count) {
    const Index runs = ceil_div(queries(a) * group(a), count), problems = batches(a) * key_heads(a);
    if (kIsUneven) return {block % problems, runs - 1 - quotient(block, problems)};
    return {quotient(block, runs), block % runs};
  }
};

struct Rows {
  const Args& a;
  Index batch, key_head, first, end;

  Rows(const Args& a, Run run, int count) : a(a) {
    batch = quotient(run.problem, key_heads(a));
    key_head = run.problem - batch * key_heads(a);
    first = run.number * count;
    end = smaller(first + count, queries(a) * group(a));
  }
  // A row past the end stands for the last one.
  Index query(int i) const { return quotient(smaller(first + i, end - 1), group(a)); }
  Index head(int i) const { return key_head * group(a) + smaller(first + i, end - 1) % group(a); }
  bool has(int i) const { return first + i < end; }
  T* result(int i) const { return result_at(a, batch, head(i), query(i)) + first_column(); }

  // One past the last key that the causal mask shows to a row.
  Index causal_end(int i) const { return CAUSAL ? smaller(keys(a), query(i) + 1) : keys(a); }
  // The keys of a row's span. This and the next read memory, so they follow the dependency wait.
  KeyRange span(int i) const {
    const i32* given = span_at(a, batch, head(i), query(i));
    return {larger(given[0], 0), smaller<Index>(larger(given[1], 0), causal_end(i))};
  }
  // The keys that any row sees, from an even one on. All lanes of a warp ask together.
  KeyRange visible_keys() const {
    if (!SPANS || a.control.worst_case) return {0, causal_end(end - first)};
    KeyRange all{keys(a), 0};
#pragma unroll 1
    for (int i = threadIdx.x % 32; has(i); i += 32) {
      const KeyRange own = span(i);
      if (own.begin < own.end) all = {smaller(all.begin, own.begin), larger(all.end, own.end)};
    }
    const Index last = most_in_warp(all.end);
    return {last > 0 ? least_in_warp(all.begin) & ~Index(1) : 0, last};
  }
};

// One past the last key that a mask shared by all rows lets through.
inline Index last_wanted(const Rows& rows, Index end, char* scratch) {
  const Mask* mask = mask_at(rows.a, rows.batch, rows.head(0), 0);
  Index last[1] = {0};
#pragma unroll 8
  for (Index key = threadIdx.x; key < end; key += THREADS)
    if (widen(mask[key])) last[0] = key + 1;
  fold<1, THREADS>(last, scratch, [](Index x, Index y) { return larger(x, y); });
  __syncthreads();
  return rows.a.control.worst_case ? end : last[0];
}
