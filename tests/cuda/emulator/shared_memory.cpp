#include "shared_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "fibers.h"

namespace emulator {
namespace {

// Block k's memory ends at (k + 1) * kSpacing. That is far more than a block may have.
constexpr size_t kSpacing = 16 << 20;
constexpr size_t kWidestAccess = 16;
const size_t kPage = getpagesize();

const SharedMemory* current;

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

}  // namespace

SharedMemory::SharedMemory(size_t blocks, size_t bytes)
    : blocks_(blocks),
      bytes_(round_up(bytes, kWidestAccess)),
      start_(static_cast<char*>(
          mmap(nullptr, (blocks + 1) * kSpacing, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (start_ == MAP_FAILED) trap("out of memory");
  const size_t mapped = round_up(bytes_, kPage);
  for (size_t rank = 0; rank < blocks; rank++) {
    char* first = of_block(rank) + bytes_ - mapped;
    if (mprotect(first, mapped, PROT_READ | PROT_WRITE)) trap("out of memory");
    std::memset(first, kPoison, mapped);
  }
  current = this;
  struct sigaction handler{};
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &handler_before_);
}

SharedMemory::~SharedMemory() {
  sigaction(SIGSEGV, &handler_before_, nullptr);
  const size_t slack = round_up(bytes_, kPage) - bytes_;
  for (size_t rank = 0; rank < blocks_; rank++)
    if (std::count(of_block(rank) - slack, of_block(rank), static_cast<char>(kPoison)) != slack)
      trap("outside of shared memory");
  munmap(start_, (blocks_ + 1) * kSpacing);
}

char* SharedMemory::of_block(size_t rank) const { return start_ + (rank + 1) * kSpacing - bytes_; }

void SharedMemory::on_fault(int signal, siginfo_t* info, void*) {
  const size_t offset = static_cast<char*>(info->si_addr) - current->start_;
  if (offset < (current->blocks_ + 1) * kSpacing) trap("outside of shared memory");
  // The access is made again, and goes to that handler.
  sigaction(signal, &current->handler_before_, nullptr);
}

}  // namespace emulator
