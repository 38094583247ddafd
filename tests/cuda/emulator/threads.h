// What emulated device code asks of the scheduler. It includes nothing, so kernels compile quickly.
#pragma once

struct Dim3 {
  unsigned x = 0, y = 0, z = 0;
};
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

using Word = unsigned;
using Size = decltype(sizeof 0);
enum class Element { f16, bf16, tf32, s8, e4m3 };

struct Grid {
  unsigned blocks, threads, cluster;  // A cooperative launch runs as one cluster.
  Size shared_bytes;
};

// Runs a grid to its end. Threads take turns in an order that changes from block to block, and each
// warp runs as far ahead as it may, so that a missing barrier changes the result.
void run_grid(void (*entry)(const void*), const void* arguments, const Grid& grid);
// Ends the process, as a fault would end the GPU's context.
[[noreturn]] void trap(const char* reason);

char* shared_memory();
void sync_block();
unsigned long long nanoseconds();

// 16 bytes, between the blocks of a cooperative launch. The store is put off until no thread can go
// on without it. A load of all ones is taken for polling, and waits until something is stored.
void store_for_grid(void* to, const Word* x);
void load_from_grid(Word* x, const void* from);

// All 32 lanes of a warp must call these together.
void sync_warp();
Word shuffle(Word word, int lane);
Word ballot(bool vote);
void load_matrices(Word* x, const void* row, bool transpose);
void store_matrices(Word* x, void* row, bool transpose);
void mma(float* d, const Word* a, Word b0, Word b1, Element element);

// The destination holds NaNs from the start of a copy until the wait for it.
void copy_async(void* to, const void* from, int bytes, bool valid);
void commit_copies();
void wait_for_copies(int pending);

float from_half(unsigned short bits);
unsigned short to_half(float x);
float from_e4m3(unsigned char code);
unsigned char to_e4m3(float x);

// The rest is Hopper's.
Word shared_address(const void* pointer);
Word in_block(Word rank, Word address);
char* shared_at(Word address, Size bytes);
void sync_warpgroup(int group);
void cluster_arrive();
void cluster_wait();

void barrier_init(Word barrier, Word count);
void barrier_arrive(Word barrier, Word expected_bytes = 0);
void barrier_wait(Word barrier, Word parity);
// The destination of these holds NaNs until no thread can go on without it.
void send(Word to, Word barrier, const void* four_words);
void load_box(Word to, Word barrier, const void* map, const int* at, int dx = 0, int dy = 0);

// An instruction takes effect at the wait for it, and reads its operands then.
struct Wgmma {
  int columns;
  Element element;
  bool transposes_b;
  void* d;
  unsigned long long b;
  bool adds;
  unsigned long long a = 0;
  const Word* a_registers = nullptr;
  Word positions = 0;
  int selector = -1;  // It is sparse unless this is -1.
};
void wgmma(const Wgmma& instruction);
void mma_commit();
void mma_wait(int pending);

}  // namespace emulator
