// Which layouts of kernels/recurrence.cuh can run a recurrence, and how long each takes.
#pragma once

#include "cuda/architecture.h"
#include "cuda/kernels/recurrence_layout.h"
#include "ir/graph.h"

namespace kiln::cuda {

struct RecurrenceProblem {
  // `weights` is their dtype. The result is [.., batch, directions, units].
  RecurrenceProblem(const Attributes& attributes, DType weights, const Shape& result,
                    const Architecture& architecture);

  // Each that fits the GPU, and is not too large for this batch. If there is one for any batch,
  // there is one for all.
  std::vector<smem::Recurrence> layouts(int64_t batch) const;
  // How many teams can run at once.
  int64_t resident_teams(const smem::Recurrence& layout) const;
  double microseconds(const smem::Recurrence& layout, int64_t steps, int64_t batch) const;

  int gates, element_bytes;
  int64_t directions, units;
  bool on_tensor_cores;
  const Architecture& gpu;

 private:
  std::vector<smem::Recurrence> teams() const;
  // Sets how the warps share the product. Gives nothing if no way fits.
  std::optional<smem::Recurrence> completed(smem::Recurrence layout) const;
  int registers_for_weights(const smem::Recurrence& layout) const;
  double cycles_of_work(const smem::Recurrence& layout) const;
  double cycles_of_exchange(const smem::Recurrence& layout) const;
};

// Whether the kernel can run this recurrence, and is about as fast as its steps are when they are
// spelled out.
bool is_worth_fusing(const Node& recurrence, const Architecture& architecture);

}  // namespace kiln::cuda
