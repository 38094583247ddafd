// A block's threads as fibers, and the instructions in which they meet.
#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kPoison = 0xff;
constexpr size_t kStackBytes = 512 << 10;

struct Copy {
  void* to;
  int bytes;
  std::array<char, 16> data;
};

// A lane's part in an instruction of the whole warp.
struct Operands {
  void* result;
  const void* source;
  Word words[2];
  int mode;
};

struct Thread {
  enum State { kReady, kAtWarp, kAtBlock, kDone };
  void* resume[5];
  State state = kDone;
  void (*instruction)(Thread* lanes) = nullptr;
  Operands operands;
  std::vector<Copy> uncommitted;
  std::deque<std::vector<Copy>> groups;
};

Thread threads[kMaxThreads];
void* scheduler[5];
void (*entry)(const void*);
const void* arguments;
char* shared;
size_t shared_size;

// swapcontext would make a system call for every switch.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

Thread& self() { return threads[threadIdx.x]; }

void stop(Thread::State state) {
  self().state = state;
  transfer(self().resume, scheduler);
}

void fiber() {
  for (;;) {
    stop(Thread::kDone);
    entry(arguments);
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = std::malloc(kStackBytes), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void meet(void (*instruction)(Thread*), const Operands& operands) {
  self().instruction = instruction;
  self().operands = operands;
  stop(Thread::kAtWarp);
}

// Until each lane has ended or waits for the block.
void run_warp(int first, int count, bool backwards) {
  Thread* lanes = threads + first;
  for (;;) {
    int waiting = 0;
    for (int k = 0; k < count; k++) {
      threadIdx.x = first + (backwards ? count - 1 - k : k);
      if (self().state == Thread::kReady) transfer(scheduler, self().resume);
      waiting += self().state == Thread::kAtWarp;
    }
    if (!waiting) return;
    if (waiting != kWarp) trap("only some lanes reach an instruction of the whole warp");
    for (int k = 0; k < kWarp; k++) {
      if (lanes[k].instruction != lanes[0].instruction)
        trap("lanes wait at different instructions");
      lanes[k].state = Thread::kReady;
    }
    lanes[0].instruction(lanes);
  }
}

void run_block(int count, bool backwards) {
  std::memset(shared, kPoison, shared_size);
  const int warps = (count + kWarp - 1) / kWarp;
  for (int k = 0; k < count; k++) {
    threads[k].state = Thread::kReady;
    threads[k].uncommitted.clear();
    threads[k].groups.clear();
  }
  for (bool waits = true; waits;) {
    for (int k = 0; k < warps; k++) {
      const int first = kWarp * (backwards ? warps - 1 - k : k);
      run_warp(first, std::min(kWarp, count - first), backwards);
    }
    waits = false;
    for (int k = 0; k < count; k++) {
      if (threads[k].state != Thread::kAtBlock) continue;
      threads[k].state = Thread::kReady;
      waits = true;
    }
  }
}

void check_shared(const void* address, size_t bytes) {
  const size_t offset = static_cast<const char*>(address) - shared;
  if (offset > shared_size || offset + bytes > shared_size) trap("outside of shared memory");
  if (offset % bytes) trap("a misaligned address in shared memory");
}

// The elements of a register, lowest first.
int unpack(Word word, Element element, float* to) {
  if (element == Element::tf32) {
    to[0] = std::bit_cast<float>(word & 0xffffe000);
    return 1;
  }
  if (element == Element::i8) {
    for (int k = 0; k < 4; k++) to[k] = static_cast<int8_t>(word >> 8 * k);
    return 4;
  }
  for (int k : {0, 1}) {
    const Word bits = word >> 16 * k & 0xffff;
    to[k] = element == Element::f16 ? from_half(bits) : std::bit_cast<float>(bits << 16);
  }
  return 2;
}

// The layouts are those of "Matrix Fragments for mma.m16n8k16", ".m16n8k8" and ".m16n8k32" in the
// PTX ISA.
void multiply(Thread* lanes) {
  const auto element = static_cast<Element>(lanes[0].operands.mode);
  const int per_word = element == Element::tf32 ? 1
                       : element == Element::i8 ? 4
                                                : 2,
            depth = 8 * per_word;
  float a[16][32], b[8][32];
  for (int lane = 0; lane < kWarp; lane++) {
    const Operands& x = lanes[lane].operands;
    const int group = lane / 4, k = lane % 4 * per_word;
    for (int r = 0; r < 4; r++)
      unpack(static_cast<const Word*>(x.source)[r], element,
             &a[group + r % 2 * 8][k + r / 2 * depth / 2]);
    for (int r = 0; r < 2; r++) unpack(x.words[r], element, &b[group][k + r * depth / 2]);
  }
  for (int lane = 0; lane < kWarp; lane++) {
    for (int r = 0; r < 4; r++) {
      const float *row = a[lane / 4 + r / 2 * 8], *column = b[lane % 4 * 2 + r % 2];
      float& sum = static_cast<float*>(lanes[lane].operands.result)[r];
      for (int k = 0; k < depth; k++) sum += row[k] * column[k];
    }
  }
}

void distribute_matrices(Thread* lanes) {
  for (int lane = 0; lane < kWarp; lane++) {
    const Operands& x = lanes[lane].operands;
    for (int matrix = 0; matrix < 4; matrix++) {
      auto at = [&](int row, int column) -> Word {
        if (x.mode) std::swap(row, column);
        return static_cast<const unsigned short*>(lanes[8 * matrix + row].operands.source)[column];
      };
      static_cast<Word*>(x.result)[matrix] =
          at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

}  // namespace

void run_grid(void (*function)(const void*), const void* given, unsigned blocks, unsigned count,
              Size shared_bytes) {
  static std::mutex mutex;
  static unsigned fibers = 0, grids = 0;
  const std::scoped_lock lock(mutex);
  for (; fibers < count; fibers++) {
    threadIdx.x = fibers;
    start_fiber();
  }
  entry = function;
  arguments = given;
  blockDim = {count, 1, 1};
  gridDim = {blocks, 1, 1};
  shared_size = shared_bytes;
  if (posix_memalign(reinterpret_cast<void**>(&shared), 1024, shared_size)) trap("out of memory");
  grids++;
  for (unsigned k = 0; k < blocks; k++) {
    blockIdx.x = grids & 2 ? blocks - 1 - k : k;
    run_block(count, (k + grids) & 1);
  }
  std::free(shared);
}

void trap(const char* reason) {
  std::fprintf(stderr, "emulated GPU, block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, reason);
  std::abort();
}

char* shared_memory() { return shared; }
void sync_block() { stop(Thread::kAtBlock); }
void sync_warp() {
  meet([](Thread*) {}, {});
}

unsigned long long nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

Word shuffle(Word word, int lane) {
  auto exchange = [](Thread* lanes) {
    for (int k = 0; k < kWarp; k++) {
      const Operands& x = lanes[k].operands;
      *static_cast<Word*>(x.result) = lanes[x.mode].operands.words[0];
    }
  };
  meet(exchange, {.result = &word, .words = {word}, .mode = lane});
  return word;
}

Word ballot(bool vote) {
  auto count = [](Thread* lanes) {
    Word votes = 0;
    for (int k = 0; k < kWarp; k++) votes |= lanes[k].operands.words[0] << k;
    for (int k = 0; k < kWarp; k++) *static_cast<Word*>(lanes[k].operands.result) = votes;
  };
  Word votes = 0;
  meet(count, {.result = &votes, .words = {vote}});
  return votes;
}

void load_matrices(Word* x, const void* row, bool transpose) {
  check_shared(row, 16);
  meet(distribute_matrices, {.result = x, .source = row, .mode = transpose});
}

void mma(float* d, const Word* a, Word b0, Word b1, Element element) {
  meet(multiply, {d, a, {b0, b1}, static_cast<int>(element)});
}

void copy_async(void* to, const void* from, int bytes, bool valid) {
  check_shared(to, bytes);
  if (valid && reinterpret_cast<size_t>(from) % bytes) trap("cp.async from a misaligned address");
  Copy& copy = self().uncommitted.emplace_back(Copy{to, bytes, {}});
  if (valid) std::memcpy(copy.data.data(), from, bytes);
  std::memset(to, kPoison, bytes);
}

void commit_copies() {
  self().groups.push_back(std::move(self().uncommitted));
  self().uncommitted.clear();
}

void wait_for_copies(int pending) {
  for (auto& groups = self().groups; std::ssize(groups) > pending; groups.pop_front())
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

}  // namespace emulator
