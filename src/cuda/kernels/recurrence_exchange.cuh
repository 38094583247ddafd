// The ways in which the outputs of a step reach all blocks of a team, for recurrence.cuh.
//
// Each way has the same members:
//  - `begin` comes after the initial outputs are in the first buffer.
//  - `receive` waits for the outputs that a step reads, and gives their buffer.
//  - `send` hands on a piece for a step. Each of kSenders lanes calls it with the same piece.
#pragma once

#include "recurrence_product.cuh"

constexpr int kSenders = L.units_in_piece();
constexpr int kPlaces = L.output_bytes() / L.kPieceBytes;

// A place counts the pieces of a buffer.
inline int place_of(int row, int piece) { return (piece / 4 * L.rows + row) * 4 + piece % 4; }
inline int row_at(int place) { return place / 4 % L.rows; }
inline int piece_at(int place) { return place / (4 * L.rows) * 4 + place % 4; }

inline char* output_buffer(u32 step) {
  return shared_memory() + step % L.buffers() * L.output_bytes();
}

#if defined(EXCHANGE_IN_BLOCK)

struct Exchange {
  Exchange(const Args&, Index /*job*/) {}
  void begin() const {}
  const char* receive(Index /*step*/, bool /*is_last_step*/) const {
    __syncthreads();
    return output_buffer(0);
  }
  void send(Index /*step*/, int place, const Piece& piece, int sender) const {
    if (sender == 0) piece.store<16>(output_buffer(0) + place * L.kPieceBytes);
  }
  void end() const {}
};

#elif defined(EXCHANGE_IN_CLUSTER)

// There are two buffers. A block writes one again only after it has the outputs of the step
// between, which all blocks send after they have read it.
struct Exchange {
  Exchange(const Args&, Index /*job*/) {}

  void begin() const {
    if (threadIdx.x < L.buffers()) barrier_init(barrier(threadIdx.x), 1);
    barrier_publish();
    __syncthreads();
    cluster_arrive();
    cluster_wait();
  }

  const char* receive(Index step, bool is_last_step) const {
    if (threadIdx.x == 0 && !is_last_step)
      barrier_expect(barrier(step + 1), L.rows * L.pieces() * L.kPieceBytes);
    if (step > 0) barrier_wait(barrier(step), u32(step - 1) / 2 % 2);
    return output_buffer(step);
  }

  void send(Index step, int place, const Piece& piece, int sender) const {
    const u32 to = shared_address(output_buffer(step)) + place * L.kPieceBytes;
    EACH(k, ceil_div(L.blocks, kSenders)) {
      const int rank = k * kSenders + sender;
      if (rank < L.blocks) ::send(in_block(rank, to), in_block(rank, barrier(step)), piece.words);
    }
  }

  // No block leaves while what it has sent is under way.
  void end() const {
    cluster_arrive();
    cluster_wait();
  }

  static u32 barrier(u32 step) {
    return shared_address(shared_memory()) + L.barriers_start() +
           step % L.buffers() * kiln::smem::kBarrierBytes;
  }
};

#else

// Each step has a buffer of its own in the scratch memory, which recurrence_blank.cuh has filled
// with kBlank. No output is that word, so a reader sees what has come without a flag or a fence.
struct Exchange {
  static constexpr u32 kBlank = ~0u, kOtherNan = 0x7fff7fff;  // Both are NaN in every float type.
  static constexpr int kLoads = L.polled_pieces();

  Exchange(const Args& a, Index job) : start_(scratch(a) + i64(job) * steps(a) * kPlaces) {}
  void begin() const {}

  const char* receive(Index step, bool is_last_step) const {
    for (int first = 0; step > 0 && first < kPlaces; first += kLoads * THREADS)
      fetch(buffer(step), first + threadIdx.x);
    // The blanks of a long sequence may have left the cache.
    if (!is_last_step && blockIdx.x % L.blocks == step % L.blocks) {
      for (int place = 2 * threadIdx.x; place < kPlaces; place += 2 * THREADS)
        prefetch_to_l2(buffer(step + 1) + place);
    }
    __syncthreads();
    return output_buffer(0);
  }

  void send(Index step, int place, Piece piece, int sender) const {
    EACH(l, 4) piece.words[l] = piece.words[l] == kBlank ? kOtherNan : piece.words[l];
    if (sender == 0) store_for_grid(buffer(step) + place, piece.words);
  }

  void end() const {}

 private:
  uint4* buffer(Index step) const { return start_ + i64(step) * kPlaces; }

  // Traps rather than hangs if the pieces never come.
  static void fetch(const uint4* from, int first) {
    auto is_sent = [&](int k) { return piece_at(first + k * THREADS) < L.pieces(); };
    Piece pieces[kLoads] = {};
    for (u32 tries = 0;; tries++) {
      EACH(k, kLoads)
        if (is_sent(k)) load_from_grid(pieces[k].words, from + first + k * THREADS);
      u32 highest = 0;
      EACH(k, kLoads)
        EACH(l, 4) highest = larger(highest, pieces[k].words[l]);
      if (highest != kBlank) break;
      if (tries == 1 << 26) trap();
    }
    EACH(k, kLoads)
      if (is_sent(k)) pieces[k].store<16>(output_buffer(0) + (first + k * THREADS) * L.kPieceBytes);
  }

  uint4* start_;
};

#endif
