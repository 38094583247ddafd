// Matmul and convolution of float32 on Hopper's tensor cores, as accurate as plain float32.
//
// TMA brings both operands in as they are, and they are split into parts on the chip (see
// float_parts.cuh). A consumer warp splits its rows of wgmma's left operand in registers. Three
// helper warps split the right operand in shared memory. Tensor cores truncate their sums, so they
// sum only one stage, and the consumers add the stages. A result that is not finite, because an
// operand is not or because the scaled sum overflowed, is computed again without tensor cores.
// That can take long, so no wait here has a limit.
//
// Beside what wgmma_pipeline.cuh needs, the generator defines:
//   SLICE_BYTES       how much of a slice can be other than zero
//   x_at, w_at        as in codegen/locators.h, with runs of RUN elements
//   wgmma_of_parts()  for bfloat16, with the left operand in registers
#pragma once

#include "float_parts.cuh"
#include "wgmma_pipeline.cuh"

static_assert(DEPTH == 1 && GROUPS == 2 && TEAMS == 1 && MULTICAST == 1 && !KEPT_STEPS);
static_assert(THREADS == 384 && SPARE_ROWS == kMmaColumns);

constexpr int kHelpers = 3;
// An instruction takes 16 floats' parts from each row, so a slice needs one or two.
constexpr int kRuns = ceil_div(SLICE_BYTES, 64);

// Eight floats, in the 16-byte chunks 2q and 2q + 1 of a row, make chunk q of each part. Its word i
// pairs word i of both: the depth may be in any order, as long as the two operands agree.
struct Stage {
  u32 left, right, spare;

  Stage(Shared shared, int stage)
      : left(SWAP ? shared.w(stage) : shared.x(stage)),
        right(SWAP ? shared.x(stage) : shared.w(stage)),
        spare(shared.spare(stage)) {}

  static char* chunk_at(u32 slice, int row, int chunk) {
    const u32 start = slice - shared_address(shared_memory());
    return shared_memory() + start + row * 128 + (chunk ^ row % 8) * 16;
  }
  // The first two parts of the right operand take the place of its floats.
  u32 slice_of(int part) const { return part < 2 ? right : spare; }
  static constexpr int first_chunk_of(int part) { return part % 2 * 4; }
};

// The helpers have split the stage. These barriers follow those of the stages.
inline u32 is_split(const Args& a, Shared shared, int stage) {
  return shared.full(a.control.stages + stage);
}

// A helper warp takes every third group of 8 rows, and a lane 8 floats of one row.
inline void split_right(Stage stage, int helper) {
  constexpr int kApart = kHelpers * 8, kRoundsOfRows = ceil_div(kMmaColumns, kApart);
  const int lane = threadIdx.x % 32, row = helper * 8 + lane % 8, own = lane / 8;
  auto has_rows = [&](int round) {
    return (round + 1) * kApart <= kMmaColumns || round * kApart + row < kMmaColumns;
  };
  auto at = [&](u32 slice, int round, int chunk) {
    return Stage::chunk_at(slice, row, chunk) + round * kApart * 128;
  };
  Pack<float, 4> floats[2][2];
  auto load = [&](int round) {
    EACH(l, 2) floats[round % 2][l].load<16>(at(stage.right, round, 2 * own + l), has_rows(round));
  };
  load(0);
  EACH(round, kRoundsOfRows) {
    if (!has_rows(round)) break;
    if (round + 1 < kRoundsOfRows) load(round + 1);
    Pack<u32, 4> parts[kParts];
    EACH(i, 4) {
      const PairOfParts pair(floats[round % 2][0][i], floats[round % 2][1][i]);
      EACH(part, kParts) parts[part].words[i] = pair.words[part];
    }
    __syncwarp();  // Other lanes have read what this one overwrites.
    EACH(part, kParts)
      parts[part].store<16>(at(stage.slice_of(part), round, Stage::first_chunk_of(part) + own));
  }
}

// A lane's share of a warp's 16 rows of the left operand.
struct LeftParts {
  u32 words[kParts][kRuns][4];

  LeftParts(Stage stage, int first_row, int lane) {
    EACH(chunk, 2 * kRuns) {
      u32 floats[4];
      load_matrices(floats,
                    Stage::chunk_at(stage.left, first_row + lane % 16, 2 * chunk + lane / 16));
      EACH(half, 2) {
        const PairOfParts pair(bit_cast<float>(floats[half]), bit_cast<float>(floats[2 + half]));
        EACH(part, kParts) words[part][chunk / 2][chunk % 2 * 2 + half] = pair.words[part];
      }
    }
    pin_all();
  }
  void pin_all() {
    EACH(part, kParts)
      EACH(l, kRuns * 4) pin(words[part][l / 4][l % 4]);
  }
};

// One warpgroup adds and splits while the other multiplies. A warpgroup must not split its next
// operand while its own instructions run: ptxas 13.0 then reuses registers that those still read.
inline void multiply(const Args& a, Shared shared, Tile& tile, u32 nth, int) {
  Ring ring = Ring::after(nth * steps(a), a.control.stages);
#pragma unroll 1
  for (int step = 0; step < steps(a); step++, ring.advance(a.control.stages)) {
    const Stage stage(shared, ring.stage);
    barrier_wait_long(shared.full(ring.stage), ring.phase);
    EACH(slab, kSlabs) {
      LeftParts left(stage, tile.mma_row(slab), tile.lane);
      if (slab == 0) barrier_wait_long(is_split(a, shared, ring.stage), ring.phase);
      float sums[kFragments * 4];
      mma_begin();
      EACH(product, kProducts) {
        const int part = right_part(product);
        const u64 right = describe(stage.slice_of(part)) + Stage::first_chunk_of(part);
        EACH(run, kRuns) {
          wgmma_of_parts(sums, left.words[left_part(product)][run], right + 2 * run,
                         product + run > 0);
        }
      }
      mma_commit();
      mma_wait<0>();
      left.pin_all();
      if (slab + 1 == kSlabs) shared.free(ring.stage, tile.lane);
      EACH(l, kFragments * 4) pin(sums[l]), tile.sums[slab][l] += sums[l];
    }
  }
}

// Where a block's `step` begins in the depth. The slices of a convolution start anew at each tap.
inline Index depth_at(const Args& a, int step) {
  const Index slice = blockIdx.x % SPLIT * steps(a) + step;
  const Index tap = CONVOLVES ? slice / Cursor::kSlicesPerTap : 0;
  return smaller<Index>(tap * CHANNELS + (slice - tap * Cursor::kSlicesPerTap) * kSlice, depth(a));
}

inline bool is_finite(float x) { return x - x == 0; }

// Computes a lane's four sums of a fragment without tensor cores, over the block's share of the
// depth. A sum in float32 overflows as eager's does. Where it does not, one in float64 is closer.
inline void sum_plainly(const Tile& tile, const Place& place, int slab, int fragment,
                        float (&sums)[4]) {
  const Args& a = tile.a;
  const int down = tile.mma_row(slab) + tile.lane / 4, across = fragment * 8 + tile.lane % 4 * 2;
  const Index end = depth_at(a, steps(a));
  double closer[4] = {};
#pragma unroll 1
  for (Index k = depth_at(a, 0); k < end; k += RUN) {
    Pack<float, RUN> x[2], w[2];
    EACH(l, 2) {
      const Index row = place.row_of(SWAP ? across + l : down + 8 * l);
      const Index column = place.column + (SWAP ? down + 8 * l : across + l);
      const float* from = row < rows(a) ? x_at(a, place.batch, row, k) : nullptr;
      x[l].load<4 * RUN>(from, from != nullptr);
      from = column < columns(a) ? w_at(a, place.matrix(), column, k) : nullptr;
      w[l].load<4 * RUN>(from, from != nullptr);
    }
    EACH(i, RUN) {
      EACH(l, 4) {
        const float p = x[SWAP ? l % 2 : l / 2][i], q = w[SWAP ? l / 2 : l % 2][i];
        sums[l] = fmaf(p, q, sums[l]);
        closer[l] += double(p) * q;
      }
    }
  }
  EACH(l, 4) sums[l] = is_finite(sums[l]) ? float(closer[l]) : sums[l];
}

// Replaces each sum that is not finite. Registers cannot be indexed, so they are searched.
inline void sum_again(Tile& tile, const Place& place) {
  auto each_sum = [&](int fragment, auto visit) {
    EACH(l, kAccumulators) {
      if (l / 4 == fragment) visit(l % 4, tile.sums[l / (kFragments * 4)][l % (kFragments * 4)]);
    }
  };
#pragma unroll 1
  for (int fragment = 0; fragment < kSlabs * kFragments; fragment++) {
    bool is_good = true;
    each_sum(fragment, [&](int, float sum) { is_good &= is_finite(sum); });
    if (is_good) continue;
    float plain[4] = {};
    sum_plainly(tile, place, fragment / kFragments, fragment % kFragments, plain);
    each_sum(fragment, [&](int i, float& sum) { sum = is_finite(sum) ? sum : plain[i]; });
  }
}

template <>
struct Roles<Shared> : PlainRoles {
  static constexpr int kProducerRegisters = 56;
  static constexpr bool kLoadsAhead = false;

  static void set_up(const Args& a, Shared shared) {
    if (threadIdx.x < a.control.stages) barrier_init(is_split(a, shared, threadIdx.x), kHelpers);
  }

  static void help(const Args& a, Shared shared, int helper) {
    if (kHasPeers) cluster_wait();  // See Workspace::wait_as_producer.
    barrier_wait_long(shared.inputs_ready(), 0);
    Ring ring{0, 0};
    const u32 count = Place::count(a);
    for (u32 tile = blockIdx.x / SPLIT; tile < count; tile += gridDim.x / SPLIT) {
#pragma unroll 1
      for (int step = 0; step < steps(a); step++, ring.advance(a.control.stages)) {
        barrier_wait_long(shared.full(ring.stage), ring.phase);
        split_right(Stage(shared, ring.stage), helper);
        fence_for_copies();
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(is_split(a, shared, ring.stage));
      }
    }
  }

  static void complete(Tile& tile, const Place& place) {
    float total = 0;  // It cannot overflow, so it is finite if all sums are.
    EACH(slab, kSlabs)
      EACH(l, kFragments * 4) total += tile.sums[slab][l] *= kUnitOfProducts;
    if (!is_finite(total) && !tile.a.control.worst_case) sum_again(tile, place);
    __syncwarp();
    // A piece past the edge is not loaded. The last tile's would stay in registers all along.
    EACH(chunk, kChunks)
      EACH(round, kRounds) tile.pieces[chunk][round] = {};
  }
};

#include "wgmma_block.cuh"
