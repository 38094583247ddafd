// A matmul or convolution whose epilogue runs while the tensor cores multiply the next tile.
//
// The widest tiles leave no registers for a second team's sums. But once they are rounded to 16
// bits, the sums take half as many. So a warp holds them, starts on the next tile, and passes one
// round of pieces through the epilogue after it has queued each stage.
//
// The generator defines what wgmma_pipeline.cuh needs, and SLICE_BYTES as for wgmma.cuh.
#pragma once

#include "wgmma_pipeline.cuh"

static_assert(kIsHalf<Result> && !SWAP && kSlabs * TEAMS * SPLIT == 1 && kPieces % 32 == 0);

// A warp's share of the tile before the one that is being multiplied.
class HeldTile {
 public:
  static constexpr int kAllRounds = kChunks * kRounds;
  // The epilogue's operands take longer to load than a stage to multiply. So those of this many
  // rounds are under way, in up to 16 registers.
  static constexpr int kAhead = sizeof(Piece) < 4 || sizeof(Piece) > 32 ? 1
                                : sizeof(Piece) > 16                    ? 2
                                                                        : kRounds;

  HeldTile(Tile& tile, const Place& place) : tile_(tile), place_(place) {}

  bool is_finished() const { return round_ == kAllRounds; }

  // Turns to the tile that is being multiplied.
  void expect(const Place& place) {
    place_ = place;
    round_ = 0;
    EACH(i, kAhead) pieces_[i].load(tile_.a, place_.batch, row(i), column(i));
  }

  // Takes that tile's sums. The first chunk waits in shared memory, and the others in registers.
  void take() {
    EACH(fragment, kFragments) {
      Sum v[4];
      tile_.scaled_sums(fragment / CHUNK, fragment % CHUNK, v);
      EACH(half, 2) pairs_[fragment][half] = pack(v[2 * half], v[2 * half + 1], Result{});
    }
    stage(0);
  }

  // Stores a piece in each lane. `turn` is the round's number modulo kAhead.
  void finish_round(int turn) {
    UNROLL for (int chunk = 1; chunk < kChunks; chunk++) {
      if (turn == 0 && round_ == chunk * kRounds) stage(chunk);
    }
    Pack<Result, Piece::kColumns> results;
    results.load<16>(staged() + row_in_chunk(round_) * kPitch + column_in_chunk() * sizeof(Result));
    Sum x[Piece::kColumns];
    EACH(i, Piece::kColumns) x[i] = results[i];
    pieces_[turn].finish(tile_.a, place_.batch, row(round_), column(round_), x);
    pieces_[turn].load(tile_.a, place_.batch, row(round_ + kAhead), column(round_ + kAhead));
    round_++;
  }

 private:
  char* staged() const { return tile_.memory + tile_.warp * kStagedRows * kPitch; }

  void stage(int chunk) {
    const u32 first = shared_address(staged()) + tile_.lane % 16 * kPitch;
    __syncwarp();
    EACH(i, fragments_in(chunk)) {
      const auto& [upper, lower] = pairs_[chunk * CHUNK + i];
      store_matrices<false>(first + i * 16, upper, lower);
    }
    __syncwarp();
  }

  // Where the lane's piece of a round lies.
  u32 row_in_chunk(u32 round) const { return (round % kRounds * 32 + tile_.lane) / kPiecesAcross; }
  u32 column_in_chunk() const { return u32(tile_.lane) % kPiecesAcross * Piece::kColumns; }
  int column_in_tile(u32 round) const { return round / kRounds * CHUNK * 8 + column_in_chunk(); }
  // In the result. A piece that lies past the tile has no row.
  Index row(u32 round) const {
    return column_in_tile(round) < TILE_N ? place_.row_of(tile_.mma_row(0) + row_in_chunk(round))
                                          : rows(tile_.a);
  }
  Index column(u32 round) const { return place_.column + column_in_tile(round); }

  Tile& tile_;
  Place place_;
  u32 round_ = kAllRounds;
  u32 pairs_[kFragments][2];
  Piece pieces_[kAhead];
};

// Goes through the stages of all of a block's tiles.
class Product {
 public:
  Product(Tile& tile, Shared shared) : tile_(tile), shared_(shared) {}

  void begin(const Job& job) {
    step_ = 0;
    steps_ = job.end_step(tile_.a) - job.first_step(tile_.a);
  }
  bool is_queued() const { return step_ == steps_; }

  // Queues a stage's instructions. Halfway through them, it frees the stage before.
  void queue_stage() {
    constexpr int kEach = SLICE_BYTES / 32, kAll = DEPTH * kEach, kFirst = larger(kAll / 2, 1);
    const u64 x = describe(shared_.x(ring_.stage)) + tile_.first_mma_row(0) * 8,
              w = describe(KEPT_STEPS ? shared_.kept(step_) : shared_.w(ring_.stage));
    barrier_wait(shared_.full(ring_.stage), ring_.phase);
    mma_begin();
    EACH(i, kAll) {
      const int slice = i / kEach, k = i % kEach * 2;
      wgmma(tile_.sums[0], x + slice * TILE_M * 8 + k, w + slice * TILE_N * 8 + k, i + step_ > 0);
      if (i + 1 == kFirst || i + 1 == kAll) mma_commit();
      if (i + 1 != kFirst) continue;
      mma_wait<1>();
      if (step_ > 0) free_last_stage();
    }
    ring_.advance(tile_.a.control.stages);
    step_++;
  }

  // Queues the tile's other stages, and waits for its sums.
  void complete() {
#pragma unroll 1
    while (!is_queued()) queue_stage();
    mma_wait<0>();
    tile_.pin_all();
    free_last_stage();
  }

 private:
  void free_last_stage() const {
    shared_.free((ring_.stage ? ring_.stage : tile_.a.control.stages) - 1, tile_.lane);
  }

  Tile& tile_;
  const Shared shared_;
  Ring ring_{0, 0};
  int step_ = 0, steps_ = 0;
};

// Takes the place of the loop in wgmma_block.cuh.
inline void consume(const Args& a, Shared shared, int warp) {
  const u32 count = Job::count(a);
  u32 number = blockIdx.x;
  if (number >= count) return a.control.finish();
  if (kHasPeers) cluster_wait();
  if (!CONSTANT_AFFINE) barrier_wait_long(shared.inputs_ready(), 0);
  Tile tile{a, shared.tile, warp};
  Place place(a, number);
  tile.fetch_affine(place);
  tile.start();
  Product product(tile, shared);
  HeldTile held(tile, place);
  barrier_wait_long(shared.inputs_ready(), 0);
  a.control.wait();
  if (KEPT_STEPS) barrier_wait(shared.full(a.control.stages), 0);

  for (;;) {
    product.begin(Job(a, number));
    product.queue_stage();
    tile.take_affine();
    number += gridDim.x;
    const Place next(a, Job(a, number).tile);
    if (number < count) tile.fetch_affine(next);
    // A shallow tile has fewer stages than there are rounds.
    const int rounds_per_stage = ceil_div(HeldTile::kAllRounds, steps(a));
#pragma unroll 1
    for (int rounds = 0; !held.is_finished();) {
      EACH(turn, HeldTile::kAhead) {
        held.finish_round(turn);
        if (++rounds % rounds_per_stage == 0 && !product.is_queued()) product.queue_stage();
      }
    }
    if (number >= count) break;
    held.expect(place);
    product.complete();
    held.take();
    place = next;
  }
  if (MOST_CUTS == 1) tile.load_ahead(place);  // Adding cuts takes those registers.
  product.complete();
  a.control.release_if(kBeforeEpilogue);
  if (add_cuts(tile, Job(a, number - gridDim.x))) {
    if (MOST_CUTS > 1) tile.load_ahead(place);
    tile.finish(place);
  }
  a.control.finish();
}

#include "wgmma_block.cuh"
