#include "cuda/architecture.h"

namespace kiln::cuda {
namespace {

struct Row {
  int capability, shared_kib, threads, scalar_rate;
  int multiprocessors, l2_mib, gigabytes_a_second, clock, tensor_rate;
  double mma_share = 1;
};

// The limits are those of the CUDA Programming Guide's table of compute capabilities, and the rest
// is what NVIDIA publishes of each card. Of the shares, only Hopper's is measured.
constexpr Row kRows[] = {
    {75, 64, 1024, 64, 40, 4, 320, 1590, 512},                // T4
    {80, 163, 2048, 64, 108, 40, 2039, 1410, 1024},           // A100
    {86, 99, 1536, 128, 84, 6, 696, 1740, 512},               // A40
    {87, 163, 1536, 128, 16, 4, 205, 1300, 1024},             // Jetson AGX Orin
    {89, 99, 1536, 128, 128, 72, 1008, 2520, 256},            // RTX 4090
    {90, 227, 2048, 128, 132, 50, 3352, 1980, 2048, 0.625},   // H100
    {100, 227, 2048, 128, 148, 126, 7700, 1965, 4096, 0.25},  // B200
    {103, 227, 2048, 128, 148, 126, 7700, 1965, 4096, 0.25},  // B300
    {110, 227, 1536, 128, 20, 32, 273, 1575, 4096, 0.25},     // Jetson AGX Thor
    {120, 99, 1536, 128, 170, 96, 1792, 2407, 256},           // RTX 5090
    {121, 99, 1536, 128, 48, 24, 273, 2500, 512},             // DGX Spark
};

Architecture architecture_of(const Row& row) {
  Architecture gpu;
  static_cast<Card&>(gpu) = {.multiprocessors = row.multiprocessors,
                             .l2_bytes = int64_t{row.l2_mib} << 20,
                             .bandwidth = int64_t{row.gigabytes_a_second} * 1000,
                             .clock = row.clock,
                             .tensor_rate = row.tensor_rate};
  gpu.multiprocessors_at_hand = row.multiprocessors;
  gpu.capability = row.capability;
  gpu.shared_bytes = row.shared_kib << 10;
  gpu.threads = row.threads;
  gpu.scalar_rate = row.scalar_rate;
  gpu.mma_share = row.mma_share;
  gpu.has_wgmma = row.capability == 90;
  return gpu;
}

// The GPU for which rate_table.h has its values.
const Architecture& reference() {
  static const Architecture h100 = architecture_of(*std::ranges::find(kRows, 90, &Row::capability));
  return h100;
}

}  // namespace

const std::vector<Architecture>& Architecture::known() {
  static const std::vector<Architecture> all = [] {
    std::vector<Architecture> made;
    for (const Row& row : kRows) {
      Architecture gpu = architecture_of(row);
      made.push_back(gpu = gpu.on(gpu));
      // Hopper is also known without wgmma, as sm_90.
      if (std::exchange(gpu.has_wgmma, false)) made.push_back(gpu);
    }
    return made;
  }();
  return all;
}

Architecture Architecture::named(const std::string& name) {
  const auto found = std::ranges::find(known(), name, &Architecture::name);
  if (found == known().end())
    fail<InputError>("the architecture '{}' is unknown. Kiln knows {}", name,
                     fmt::join(mapped(known(), std::mem_fn(&Architecture::name)), ", "));
  return *found;
}

Architecture Architecture::typical(int capability) {
  const Architecture* nearest = known().data();
  for (const Architecture& each : known())
    if (nearest->capability < each.capability && each.capability <= capability) nearest = &each;
  Architecture gpu = *nearest;
  gpu.capability = capability;
  gpu.has_wgmma = capability == 90;
  return gpu;
}

Architecture Architecture::on(const Card& card) const {
  Architecture gpu = *this;
  static_cast<Card&>(gpu) = card;
  gpu.multiprocessors_at_hand = card.multiprocessors;
  gpu.rates = gpu.scaled({});
  return gpu;
}

Rates Architecture::scaled(const Rates& usual) const { return rescaled(usual, reference(), *this); }

Architecture Architecture::standing_in_for(const std::string& other) const {
  Architecture gpu = named(other);
  // Of what came after Hopper, Kiln uses only the instructions that Hopper has too.
  if (std::min(gpu.capability, 90) > capability || (gpu.has_wgmma && !has_wgmma))
    fail<InputError>("an {} GPU cannot run code for {}", name(), other);
  gpu.stand_in = gpu.capability == capability ? 0 : capability;
  gpu.as_ptx = gpu.capability < capability;
  gpu.shared_bytes = std::min(gpu.shared_bytes, shared_bytes);
  gpu.threads = std::min(gpu.threads, threads);
  gpu.scalar_rate = scalar_rate;
  gpu.mma_share = mma_share;
  return gpu.on(*this);
}

std::string Architecture::features() const {
  std::vector<const char*> types;
  for (DType type : {DType::f16, DType::bf16, DType::f32, DType::i8, DType::e4m3})
    if (multiplies(type)) types.push_back(type == DType::f32 ? "tf32" : short_name(type));
  std::string text = fmt::format("mma.sync 16x8x{} ({})", mma_depth(), fmt::join(types, " "));
  if (has_async_copy()) text += ", cp.async";
  if (has_dependent_launch()) text += ", dependent launch";
  if (has_tma()) text += ", TMA";
  if (has_clusters()) text += ", clusters";
  if (has_wgmma) text += ", wgmma";
  return text;
}

}  // namespace kiln::cuda
