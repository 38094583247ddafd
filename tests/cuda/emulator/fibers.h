// What the emulated instructions ask of the scheduler.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "threads.h"

namespace emulator {

constexpr int kWarp = 32, kPoison = 0xff;

// A number for the current thread that no other of its cluster has. A warp's lanes follow in turn.
int thread_number();
constexpr int kMostThreads = 132 * 256;

// A thread's asynchronous work of one kind, as it has been committed. The last group is still open.
template <class Work>
using Groups = std::deque<std::vector<Work>>;
template <class Work>
Groups<Work>& own_groups() {
  static Groups<Work> all[kMostThreads];
  Groups<Work>& own = all[thread_number()];
  if (own.empty()) own.emplace_back();
  return own;
}

// Runs `instruction` once all lanes of the warp have come, on each one's `operands`.
void meet(void (*instruction)(void* const* lanes), void* operands);
template <class T, void (*Instruction)(T* const*)>
void meet(T operands) {
  meet([](void* const* lanes) { Instruction(reinterpret_cast<T* const*>(lanes)); }, &operands);
}

// Lets other threads run, at least once.
void wait_until(const std::function<bool()>& is_ready);
// Puts `work` off until no thread can go on without it.
void defer(std::function<void()> work);
// Runs as each thread ends.
void forget_copies();

// Ends the process, as shared_at does, unless the bytes are aligned and a live block's.
void check_shared(const void* address, Size bytes);

// Rows of 32, 64 or 128 bytes have their runs of 16 in an order that depends on the address.
inline Word swizzled(Word address, Word row_bytes) {
  return address ^ (address >> 7) % (row_bytes / 16) << 4;
}

// The elements of a register, lowest first. Gives their number.
int unpack(Word word, Element element, float* to);

}  // namespace emulator
