// What emulated device code asks of the scheduler. It includes nothing, so kernels compile quickly.
#pragma once

struct Dim3 {
  unsigned x = 0, y = 0, z = 0;
};
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

using Word = unsigned;
using Size = decltype(sizeof 0);
enum class Element { f16, bf16, tf32, i8 };

// Runs a grid to its end. Threads take turns in an order that changes from block to block, and each
// warp runs as far ahead as it may, so that a missing barrier changes the result.
void run_grid(void (*entry)(const void*), const void* arguments, unsigned blocks, unsigned threads,
              Size shared_bytes);
// Ends the process, as a fault would end the GPU's context.
[[noreturn]] void trap(const char* reason);

char* shared_memory();
void sync_block();
unsigned long long nanoseconds();

// All 32 lanes of a warp must call these together.
void sync_warp();
Word shuffle(Word word, int lane);
Word ballot(bool vote);
void load_matrices(Word* x, const void* row, bool transpose);
void mma(float* d, const Word* a, Word b0, Word b1, Element element);

// The destination holds NaNs from the start of a copy until the wait for it.
void copy_async(void* to, const void* from, int bytes, bool valid);
void commit_copies();
void wait_for_copies(int pending);

float from_half(unsigned short bits);
unsigned short to_half(float x);

}  // namespace emulator
