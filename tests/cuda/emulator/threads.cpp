// The threads of a cluster of blocks as fibers, and their barriers.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "fibers.h"
#include "shared_memory.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 512 << 10;
// An address in shared memory has its block's rank above this bit. The system has the first bytes.
constexpr Word kRankShift = 24, kReserved = 1024;

struct Thread {
  enum State { kReady, kAtWarp, kAtBlock, kWaiting, kDone };
  void* resume[5];
  State state = kDone;
  void (*instruction)(void* const*) = nullptr;
  void* operands = nullptr;
  const std::function<bool()>* is_ready = nullptr;
  int at_warpgroup = 0, at_cluster = 0;  // How often it has arrived.
};

struct Block {
  std::span<Thread> threads;
  char* shared = nullptr;
  bool has_ended = false;
};

Thread threads[kMostThreads];
Thread* self;
void* scheduler[5];
void (*entry)(const void*);
const void* arguments;
std::vector<Block> blocks;
size_t shared_size;
int cluster_phase;
std::deque<std::function<void()>> deferred;

// swapcontext would make a system call for every switch.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

Word rank() { return blockIdx.x % blocks.size(); }

void stop(Thread::State state) {
  self->state = state;
  transfer(self->resume, scheduler);
}

void fiber() {
  for (;;) {
    stop(Thread::kDone);
    entry(arguments);
    forget_copies();
  }
}

[[gnu::noipa]] void start_fiber() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = std::malloc(kStackBytes), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Until each lane has ended or waits for other warps. Says whether any ran.
bool run_warp(const Block& block, size_t first, bool backwards) {
  const auto lanes =
      block.threads.subspan(first, std::min<size_t>(kWarp, block.threads.size() - first));
  for (Thread& lane : lanes)
    if (lane.state == Thread::kWaiting && (*lane.is_ready)()) lane.state = Thread::kReady;
  if (!std::ranges::count(lanes, Thread::kReady, &Thread::state)) return false;
  for (;;) {
    for (size_t k = 0; k < lanes.size(); k++) {
      threadIdx.x = first + (backwards ? lanes.size() - 1 - k : k);
      self = &block.threads[threadIdx.x];
      if (self->state == Thread::kReady) transfer(scheduler, self->resume);
    }
    const auto met = std::ranges::count(lanes, Thread::kAtWarp, &Thread::state);
    if (!met || std::ranges::count(lanes, Thread::kWaiting, &Thread::state)) return true;
    if (met != kWarp) trap("only some lanes reach an instruction of the whole warp");
    void* operands[kWarp];
    for (int k = 0; k < kWarp; k++) {
      if (lanes[k].instruction != lanes[0].instruction)
        trap("lanes wait at different instructions");
      lanes[k].state = Thread::kReady;
      operands[k] = lanes[k].operands;
    }
    lanes[0].instruction(operands);
  }
}

bool run_block(Block& block, bool backwards) {
  bool ran = false;
  const size_t warps = (block.threads.size() + kWarp - 1) / kWarp;
  for (size_t k = 0; k < warps; k++)
    ran |= run_warp(block, kWarp * (backwards ? warps - 1 - k : k), backwards);
  const size_t done = std::ranges::count(block.threads, Thread::kDone, &Thread::state);
  const size_t met = std::ranges::count(block.threads, Thread::kAtBlock, &Thread::state);
  block.has_ended = done == block.threads.size();
  if (block.has_ended) std::memset(block.shared, kPoison, shared_size);
  if (done + met == block.threads.size())
    for (Thread& thread : block.threads)
      if (thread.state == Thread::kAtBlock) thread.state = Thread::kReady;
  return ran;
}

void run_cluster(unsigned first, bool backwards) {
  const std::span all(threads, blocks.size() * blockDim.x);
  for (Thread& thread : all) {
    thread.state = Thread::kReady;
    thread.at_warpgroup = thread.at_cluster = 0;
  }
  for (Block& block : blocks) block.has_ended = false;
  cluster_phase = 0;
  while (!std::ranges::all_of(blocks, &Block::has_ended)) {
    bool ran = false;
    for (size_t k = 0; k < blocks.size(); k++) {
      blockIdx.x = first + (backwards ? blocks.size() - 1 - k : k);
      if (!blocks[rank()].has_ended) ran |= run_block(blocks[rank()], backwards);
    }
    if (ran) {
      cluster_phase += std::ranges::all_of(all, [](const Thread& thread) {
        return thread.state == Thread::kDone || thread.at_cluster > cluster_phase;
      });
      continue;
    }
    if (deferred.empty()) trap("every thread waits for another");
    (backwards ? deferred.back() : deferred.front())();
    backwards ? deferred.pop_back() : deferred.pop_front();
  }
  if (!deferred.empty()) trap("a block ends while a copy to it is under way");
}

}  // namespace

void run_grid(void (*function)(const void*), const void* given, const Grid& grid) {
  static std::mutex mutex;
  static unsigned fibers = 0, grids = 0;
  const std::scoped_lock lock(mutex);
  if (grid.cluster * grid.threads > kMostThreads) trap("too many threads run at once");
  for (; fibers < grid.cluster * grid.threads; fibers++) {
    self = &threads[fibers];
    start_fiber();
  }
  entry = function;
  arguments = given;
  blockDim = {grid.threads, 1, 1};
  gridDim = {grid.blocks, 1, 1};
  shared_size = grid.shared_bytes;
  blocks.resize(grid.cluster);
  const SharedMemory shared(grid.cluster, shared_size);
  for (size_t k = 0; k < blocks.size(); k++)
    blocks[k] = {{threads + k * grid.threads, grid.threads}, shared.of_block(k)};
  grids++;
  const unsigned clusters = grid.blocks / grid.cluster;
  for (unsigned k = 0; k < clusters; k++)
    run_cluster((grids & 2 ? clusters - 1 - k : k) * grid.cluster, (k + grids) & 1);
}

void trap(const char* reason) {
  std::fprintf(stderr, "emulated GPU, block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, reason);
  std::abort();
}

int thread_number() { return static_cast<int>(self - threads); }

void meet(void (*instruction)(void* const*), void* operands) {
  self->instruction = instruction;
  self->operands = operands;
  stop(Thread::kAtWarp);
}

void wait_until(const std::function<bool()>& is_ready) {
  self->is_ready = &is_ready;
  stop(Thread::kWaiting);
}

void defer(std::function<void()> work) { deferred.push_back(std::move(work)); }

void store_for_grid(void* to, const Word* x) {
  defer([to, words = std::vector(x, x + 4)] { std::memcpy(to, words.data(), 16); });
}
void load_from_grid(Word* x, const void* from) {
  std::memcpy(x, from, 16);
  if (x[0] == ~0U) wait_until([&] { return *static_cast<const Word*>(from) != ~0U; });
}

void sync_block() { stop(Thread::kAtBlock); }
void sync_warp() {
  meet([](void* const*) {}, nullptr);
}

void sync_warpgroup(int group) {
  if (group != static_cast<int>(threadIdx.x / 128)) trap("a warpgroup uses another's barrier");
  const auto members = blocks[rank()].threads.subspan(group * 128L, 128);
  wait_until([&, count = ++self->at_warpgroup] {
    return std::ranges::all_of(members, [&](const Thread& t) { return t.at_warpgroup >= count; });
  });
}

void cluster_arrive() { self->at_cluster++; }
void cluster_wait() {
  wait_until([count = self->at_cluster] { return cluster_phase >= count; });
}

char* shared_memory() { return blocks[rank()].shared; }
Word shared_address(const void* pointer) {
  return in_block(rank(), kReserved + (static_cast<const char*>(pointer) - shared_memory()));
}
Word in_block(Word rank, Word address) { return rank << kRankShift | address % (1 << kRankShift); }

char* shared_at(Word address, Size bytes) {
  const Word rank = address >> kRankShift, offset = in_block(0, address) - kReserved;
  if (rank >= blocks.size() || offset + bytes > shared_size) trap("outside of shared memory");
  if (offset % bytes) trap("a misaligned address in shared memory");
  if (blocks[rank].has_ended) trap("the shared memory of a block that has ended is used");
  return blocks[rank].shared + offset;
}

void check_shared(const void* address, Size bytes) {
  if (shared_at(shared_address(address), bytes) != address) trap("outside of shared memory");
}

}  // namespace emulator
