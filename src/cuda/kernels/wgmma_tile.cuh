// A tile of the result in the registers of wgmma's warps, and its way out through the epilogue.
//
// Beside what epilogue.cuh needs, the generator defines wgmma() for the tile's width, and:
//   TILE_M, TILE_N  rows and columns of a tile
//   SWAP            the weights are wgmma's 64-row operand, so TILE_M can be any multiple of 8
//   GROUPS          warpgroups that share a tile (cooperative)
//   TEAMS           2: two warpgroups alternate tiles, one multiplying while the other stores
//                   (ping-pong)
//   SPLIT, OWNERS   blocks of a cluster that share a tile's depth, and how many of them finish it
//   MULTICAST       2: the blocks of a cluster have the same columns, and each fetches half of the
//                   weights for both
//   CHUNK           fragments that pass through shared memory at a time
//   STAGING_WARPS   1, or 4: the warps of a swapped tile, which have 16 columns each, exchange
//                   their chunks, so that the epilogue touches whole cache lines
#pragma once

#include "epilogue.cuh"
#include "multicast.cuh"
#include "smem.h"

constexpr kiln::smem::Tile kTileLayout{TILE_M,     TILE_N,       SWAP,  GROUPS * TEAMS,
                                       SPLIT,      OWNERS,       CHUNK, sizeof(Result),
                                       kHasAffine, STAGING_WARPS};

constexpr int kMmaRows = SWAP ? TILE_N : TILE_M;
constexpr int kMmaColumns = SWAP ? TILE_M : TILE_N;
constexpr int kSlabs = kMmaRows / 64 / GROUPS;  // Of 64 rows, for each warpgroup.
constexpr int kConsumerWarps = 4 * kTileLayout.warpgroups;
// A fragment is a warp's 16x8 patch of the tile: four sums a thread.
constexpr int kFragments = kMmaColumns / 8;
constexpr int kOwned = kFragments / OWNERS;  // Those that an owner finishes.
constexpr int kAccumulators = kSlabs * kFragments * 4;
// Large tiles take registers from the producer, which then has to be a whole warpgroup.
constexpr bool kBorrowsRegisters = THREADS == 384;

constexpr int kChunks = ceil_div(kSlabs * kOwned, CHUNK);
// The last chunk may be short, if there is only one slab and one owner.
constexpr int fragments_in(int chunk) { return smaller(CHUNK, kSlabs * kOwned - chunk * CHUNK); }
constexpr int kStagedRows = kTileLayout.staged_rows(), kPitch = kTileLayout.pitch();
constexpr int kPiecesAcross = kTileLayout.staged_columns() / Piece::kColumns;
// A side job that watches the results needs each lane to have the same columns in all rounds.
constexpr int kStagers = WATCHES ? 32 / kPiecesAcross * kPiecesAcross : 32 * STAGING_WARPS;
constexpr int kPieces = kStagedRows * kPiecesAcross, kRounds = ceil_div(kPieces, kStagers);
static_assert(!WATCHES || (STAGING_WARPS == 1 && kOwned % CHUNK == 0));
// It then has this many sets of columns.
constexpr int kColumnSets = SWAP ? kSlabs : kOwned / CHUNK;
constexpr int column_set_of(int chunk) {
  return SWAP ? chunk * CHUNK / kOwned : chunk % kColumnSets;
}

// For how many chunks the epilogue's operands fit in registers beside the accumulators.
constexpr int kSpareRegisters = (kBorrowsRegisters ? 196
                                 : THREADS == 160  ? 160
                                                   : 64) -
                                kAccumulators - JOB_REGISTERS;
constexpr int kChunksAhead =
    smaller(kChunks, larger(kSpareRegisters, 0) / ceil_div(int(kRounds * sizeof(Piece)), 4));

constexpr bool kSharesAffine = kTileLayout.holds_affine();
constexpr int kPartialBytes = kTileLayout.partial_bytes();
constexpr int kAffineStart = kTileLayout.affine_start();
constexpr int kBarriersStart = kTileLayout.barriers_start();
static_assert(sizeof(Affine) == 8);
constexpr bool kHasPeers = SPLIT * MULTICAST > 1;
static_assert(SPLIT == 1 || kSlabs * TEAMS == 1);

#include "side_job.cuh"

// One warp's share of each tile. A `Place` has the tile's `batch` and first `column`, and gives the
// result's row for each of the tile's with `row_of`, or one past the last if there is none.
struct Tile {
  static constexpr int kAffines = SWAP ? 2 * kSlabs : ceil_div(TILE_N, 128);
  const Args& a;
  char* const memory;  // Laid out by kTileLayout.
  const int warp, lane = threadIdx.x % 32, rank = blockIdx.x % SPLIT;
  Accumulator sums[kSlabs][kFragments * 4];
  Piece pieces[kChunks][kRounds];
  Affine affine[kAffines], next_affine[kAffines];
  int parity = 0;
  SideJob job;

  int first_mma_row(int slab) const { return (warp / 4 % GROUPS * kSlabs + slab) * 64; }
  int mma_row(int slab) const { return first_mma_row(slab) + warp % 4 * 16; }
  // The warps that share a staged chunk: this one's place among them, and their barrier.
  int staging_rank() const { return threadIdx.x / 32 % STAGING_WARPS; }
  int staged_mma_row(int slab) const {
    return STAGING_WARPS > 1 ? first_mma_row(slab) : mma_row(slab);
  }
  void sync_stagers() const { STAGING_WARPS > 1 ? sync_warpgroup(warp / 4) : __syncwarp(); }
  Affine* shared_affine() const {
    return reinterpret_cast<Affine*>(memory + kAffineStart) + (warp / 4 * 2 + parity) * TILE_N;
  }

  // Loads a tile's scales and biases. It comes one tile before the `take_affine` that uses them.
  template <class Place>
  void fetch_affine(const Place& place) {
    job.fetch_constants(*this, place);
    if constexpr (kHasAffine)
      EACH(l, kAffines) {
        const int column =
            SWAP ? mma_row(l / 2) + l % 2 * 8 + lane / 4 : l * 128 + threadIdx.x % 128;
        next_affine[l] = Affine::of(a, place.batch, place.column + column);
      }
  }

  void take_affine() {
    if constexpr (kSharesAffine) {
      parity ^= 1;
      EACH(l, kAffines) {
        const int column = l * 128 + threadIdx.x % 128;
        if (column < TILE_N) shared_affine()[column] = next_affine[l];
      }
      sync_warpgroup(warp / 4);
    } else if constexpr (kHasAffine) {
      EACH(l, kAffines) affine[l] = next_affine[l];
    }
  }

  void start() {
    if (!SideJob::kStartsTile || rank >= OWNERS) clear();
  }
  void clear() {
    EACH(l, kAccumulators) sums[l / (kFragments * 4)][l % (kFragments * 4)] = 0;
    pin_all();
  }

  void pin_all() {
    EACH(l, kAccumulators) pin(sums[l / (kFragments * 4)][l % (kFragments * 4)]);
  }

  // Adds `Bytes` of depth, given the descriptors of the first rows of both operands. The groups of
  // 8 rows of x lie `Pitch` rows apart.
  template <int Bytes = 128, int Pitch = 8>
  void multiply(u64 x, u64 w) {
    constexpr int kRow = SWAP ? 8 : Pitch;
    const u64 left = (SWAP ? w : x) + first_mma_row(0) * kRow, right = SWAP ? x : w;
    UNROLL for (int k = 0; k < Bytes / 16; k += 2) EACH(l, kSlabs)
        wgmma(sums[l], left + l * 64 * kRow + k, right + k);
  }

  // Each block pushes fragments to their owner, which adds them to its own in a fixed order. So the
  // result repeats bit for bit, and no barrier of the whole cluster lies on the critical path.
  void add_partials(u32 arrived) {
    auto slot = [&](int from, int i) {
      return memory + ((from * kOwned + i) * GROUPS * 128 + threadIdx.x) * 16;
    };
    UNROLL for (int owner = 0; owner < OWNERS; owner++) {
      if (owner == rank) continue;
      const u32 to = in_block(owner, shared_address(slot(rank - (rank > owner), 0)));
      EACH(l, kOwned)
        send(to + l * GROUPS * 2048, in_block(owner, arrived), &sums[0][(owner * kOwned + l) * 4]);
    }
    if (rank >= OWNERS) return;
    UNROLL for (int owner = 1; owner < OWNERS; owner++) {
      EACH(l, kOwned * 4) sums[0][l] = owner == rank ? sums[0][owner * kOwned * 4 + l] : sums[0][l];
    }
    barrier_wait_long(arrived, 0);
    UNROLL for (int i = 0; i < kOwned; i++) {
      UNROLL for (int from = 0; from < SPLIT - 1; from++) {
        Pack<Accumulator, 4> partial;
        partial.load<16>(slot(from, i));
        EACH(l, 4) sums[0][i * 4 + l] += partial[l];
      }
    }
  }

  static constexpr int slab_of(int chunk) { return chunk * CHUNK / kOwned; }
  int mma_column(int chunk) const { return (rank * kOwned + chunk * CHUNK % kOwned) * 8; }
  int first_column(int set) const { return SWAP ? mma_row(set) : mma_column(set); }  // Of lane 0.
  // The warp's number among all that store the same columns of a tile. See Tiling::shares.
  int row_share() const { return SWAP ? rank : warp % (4 * GROUPS); }

  // Calls visit(piece, row, column, offset in the staged chunk) for this lane's pieces.
  template <class Place, class Visit>
  void each_piece(const Place& place, int chunk, Visit visit) {
    const int down = staged_mma_row(slab_of(chunk)), across = mma_column(chunk);
    EACH(l, kRounds) {
      const int i = l * kStagers + threadIdx.x % (32 * STAGING_WARPS), row = i / kPiecesAcross,
                column = i % kPiecesAcross * Piece::kColumns;
      const bool is_stager = kStagers >= 32 || lane < kStagers;
      const bool is_filled = fragments_in(chunk) == CHUNK || column < fragments_in(chunk) * 8;
      if (is_stager && (kPieces % kStagers == 0 || i < kPieces) && is_filled)
        visit(l, place.row_of((SWAP ? across : down) + row),
              place.column + (SWAP ? down : across) + column,
              row * kPitch + column * int(sizeof(Result)));
    }
  }

  template <class Place>
  void load(const Place& place, int chunk) {
    each_piece(place, chunk, [&](int round, Index row, Index column, int) {
      pieces[chunk][round].load(a, place.batch, row, column);
    });
  }

  template <class Place>
  void load_ahead(const Place& place) {
    if (rank >= OWNERS) return;
    EACH(l, kChunksAhead) load(place, l);
    job.begin(*this, place);
  }

  // This lane's sums of a chunk's ith fragment, with their scales and biases.
  void scaled_sums(int chunk, int i, Sum (&v)[4]) const {
    const int slab = slab_of(chunk), fragment = chunk * CHUNK % kOwned + i;
    Affine own[4] = {};
    EACH(l, 4) v[l] = sums[slab][fragment * 4 + l];
    if constexpr (kSharesAffine) {
      Pack<Sum, 4> two;
      two.load<16>(shared_affine() + mma_column(chunk) + i * 8 + lane % 4 * 2);
      EACH(l, 4) own[l] = {two[l % 2 * 2], two[l % 2 * 2 + 1]};
    } else if constexpr (kHasAffine) {
      EACH(l, 4) own[l] = affine[slab * 2 + l / 2];
    }
    job.apply(slab, fragment, own, v);
  }

  // Rounds a chunk to the result's type, and lays it out by rows.
  template <class T = Result>
  void stage(int chunk, char* to) {
    u32 packed[CHUNK][2];  // Stored last: the compiler cannot move a load of a scale above a store.
    UNROLL for (int i = 0; i < CHUNK; i++) {
      Sum v[4] = {};
      if (i < fragments_in(chunk)) scaled_sums(chunk, i, v);
      if constexpr (kIsHalf<T>) {
        EACH(l, 2) packed[i][l] = pack(v[2 * l], v[2 * l + 1], T{});
      } else {
        EACH(l, 4) {
          const int down = lane / 4 + l / 2 * 8, across = i * 8 + lane % 4 * 2 + l % 2;
          reinterpret_cast<Sum*>(to + (SWAP ? across : down) * kPitch)[SWAP ? down : across] = v[l];
        }
      }
    }
    if constexpr (kIsHalf<T>) {
      const u32 first =
          shared_address(to) + (SWAP ? lane % 8 * kPitch + lane / 8 % 2 * 16 : lane % 16 * kPitch);
      EACH(l, CHUNK)
        store_matrices<SWAP>(first + l * (SWAP ? 8 * kPitch : 16), packed[l][0], packed[l][1]);
    }
  }

  template <class Place>
  void finish(const Place& place) {
    if (rank >= OWNERS) return;
    job.review(*this, place);
    char* const staged = memory + kPartialBytes + warp / STAGING_WARPS * kStagedRows * kPitch;
    UNROLL for (int chunk = 0; chunk < kChunks; chunk++) {
      if (chunk + kChunksAhead < kChunks) load(place, chunk + kChunksAhead);
      // If each round covers whole rows, a lane has the same columns in all of them.
      const int first = (SWAP ? staged_mma_row(slab_of(chunk)) : mma_column(chunk)) +
                        lane % kPiecesAcross * Piece::kColumns;
      const Piece::Columns own(a, place.batch, place.column + first);
      sync_stagers();
      stage(chunk, staged + staging_rank() * 16 * sizeof(Result));
      sync_stagers();
      Pack<Result, Piece::kColumns> packs[kRounds];
      each_piece(place, chunk, [&](int round, Index, Index, int offset) {
        packs[round].template load<16>(staged + offset);
      });
      each_piece(place, chunk, [&](int round, Index row, Index column, int) {
        Sum x[Piece::kColumns];
        EACH(l, Piece::kColumns) x[l] = packs[round][l];
        pieces[chunk][round].finish(
            a, place.batch, row, column, x,
            kStagers % kPiecesAcross ? Piece::Columns(a, place.batch, column) : own,
            [&](const Sum* stored) { job.watch(a, chunk, round, row, column, stored); });
      });
      job.end_chunk(*this, place, chunk);
    }
  }
};

// A kernel overloads this to fetch constants for a tile, ahead of its operands.
template <class Shared, class Place>
void prepare(const Shared&, const Tile&, const Place&) {}

using kiln::smem::kMaxStages;
constexpr int kSlice = 128 / sizeof(Operand);

// What follows a kernel's operands in shared memory: the tile's, then barriers.
struct Workspace {
  char* tile;
  u32 base, barriers;
  explicit Workspace(int operand_bytes)
      : tile(shared_memory() + operand_bytes),
        base(shared_address(shared_memory())),
        barriers(base + operand_bytes + kBarriersStart) {}
  u32 full(int stage) const { return barriers + stage * 8; }
  u32 empty(int stage) const { return full(kMaxStages + stage); }
  u32 turn(int team) const { return full(2 * kMaxStages + team); }
  u32 partials_arrived() const { return turn(2); }
  u32 inputs_ready() const { return turn(3); }

  void free(int stage, int lane) const { free_stage<MULTICAST>(empty(stage), lane); }
  void wait_as_producer(const Args& a) const {
    // The producer needs nothing of the other blocks. But under compute-sanitizer's racecheck, a
    // cluster's barrier completes only once all of its threads wait on it.
    if (SPLIT > 1) cluster_wait();
    a.control.wait_for_inputs();
    barrier_arrive(inputs_ready());
  }
};
