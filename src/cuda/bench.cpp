#include "cuda/bench.h"

#include <chrono>
#include <thread>

#include "base/parallel.h"
#include "cuda/clock.h"

namespace kiln::cuda {
namespace {

// A GPU that averages much more than this share of its tensor cores' rate meets its power limit.
// Its clock then swings by more than tactics differ.
constexpr double kCoolShare = 0.247;
// A reading of a coarse clock errs by up to a tick. The mean of three turns of this many errs by
// less than a tenth of one.
constexpr int kCoarseReadings = 48;

// In FLOP a microsecond.
double cool_rate(const Card& gpu) {
  return kCoolShare * 2 * gpu.tensor_rate * gpu.clock * gpu.multiprocessors;
}

Times typical_times(const std::vector<Times>& runs, double tick) {
  Times result;
  for (size_t k = 0; k < runs[0].size(); k++)
    result.push_back(typical_time(mapped(runs, [&](const Times& run) { return run[k]; }), tick));
  return result;
}

double time_replays(Sequence& sequence, int count, CUstream stream) {
  const auto start = std::chrono::steady_clock::now();
  for (int k = 0; k < count; k++) sequence.replay(stream);
  KILN_CU(cuStreamSynchronize, stream);
  const std::chrono::duration<double, std::micro> all = std::chrono::steady_clock::now() - start;
  return all.count() / count;
}

}  // namespace

Bench::Bench(const Toolkit& toolkit, const Plan& plan, const Catalog& catalog, const Sizes& sizes,
             const Allocator& allocate, CUstream stream)
    : toolkit_(toolkit),
      plan_(plan),
      catalog_(catalog),
      sizes_(sizes),
      allocate_(allocate),
      stream_(stream),
      arena_(plan.run, plan.buffers) {
  const Stage stage = stages_of(plan.run)[0];
  arena_.place(stage, sizes);
  for (int i = 0; i < stage.end; i++) {
    const Step& step = plan.run[i];
    if (step.op == Op::read || sizes(step.work()) <= 0) continue;
    steps_.push_back(i);
    cool_length_ += step.flops(sizes) / cool_rate(toolkit.device->hardware());
    for (const Access& slot : step.slots) {
      const Buffer& buffer = plan.buffers[slot.buffer];
      if (buffer.storage == Storage::input || buffer.storage == Storage::output)
        outside_[slot.buffer] = bytes_of(buffer, sizes);
    }
  }
}

bool Bench::fits_in_memory() const {
  auto bytes = static_cast<double>(arena_.bytes());
  for (auto [buffer, size] : outside_) bytes += static_cast<double>(size);
  return bytes < static_cast<double>(toolkit_.device->free_bytes()) / 3;
}

void Bench::allocate(const Addresses& constants) {
  marker_ = make_marker(toolkit_);
  tick_ = clock_tick(toolkit_, stream_);
  static std::mutex mutex;
  static std::map<Device*, FaultWord> ignored;
  const std::scoped_lock lock(mutex);
  FaultWord& word = ignored[toolkit_.device];
  fault_ = word = word ? word : toolkit_.device->new_fault_word();
  addresses_ = constants;
  Address base = memory_.emplace_back(allocate_(arena_.bytes())).get();
  for (int k = 0; k < addresses_.size(); k++)
    if (arena_.offset(k) != kNone) addresses_[k] = base + arena_.offset(k);
  for (auto [k, bytes] : outside_) {
    addresses_[k] = memory_.emplace_back(allocate_(bytes)).get();
    // These bytes make a small positive number in every float type. Integers may be indices.
    const DType dtype = plan_.buffers[k].dtype;
    const int fill = is_float(dtype) ? 0x3b : dtype == DType::b8 ? 1 : 0;
    if (bytes) KILN_CU(cuMemsetD8Async, on_device(addresses_[k]), fill, bytes, stream_);
  }
}

Bench::Sequences Bench::line_up(const std::vector<Lineup>& lineups, bool times_steps) const {
  Sequences made;
  int64_t scratch_bytes = 0;
  std::map<const Built*, Pattern> patterns;
  for (const Lineup& lineup : lineups) {
    Sequence& sequence = made.all.emplace_back(*toolkit_.device, toolkit_.overlaps_kernels());
    std::vector<size_t>& launched = made.launched.emplace_back();
    for (size_t k = 0; k < steps_.size(); k++) {
      const int i = steps_[k];
      const Kind* kind = catalog_.kind_of_run(i);
      if (!lineup.contains(kind) || !lineup.at(kind)->tactic->parts_served)
        kind = &catalog_.kind_of(i);
      const Built* built = lineup.at(kind);
      sequence.add(plan_.run[i],
                   patterns.try_emplace(built, kind->task, *built, sizes_).first->second,
                   {.fault = fault_, .worst_case = true});
      launched.push_back(k);
      k += std::max(built->tactic->parts_served, 1) - 1;
    }
    if (times_steps) sequence.time_steps(marker_);
    scratch_bytes = std::max(scratch_bytes, sequence.scratch_bytes());
  }
  made.scratch = allocate_(scratch_bytes);
  for (Sequence& sequence : made.all) sequence.place(addresses_, made.scratch.get());
  return made;
}

Times Bench::measure(Sequence& sequence) {
  const auto start = std::chrono::steady_clock::now();
  Times times = sequence.measure(stream_);
  length_ = std::accumulate(times.begin(), times.end(), 0.0);
  if (cool_length_ > length_)
    std::this_thread::sleep_until(start + std::chrono::duration<double, std::micro>(cool_length_));
  return times;
}

// A long run needs fewer, since a tick is little beside it.
int Bench::readings_in_turn() const {
  if (!is_coarse(tick_)) return 1;
  const double fitting = 2 * kLongRun / std::max({length_, cool_length_, 1.0});
  return std::clamp(static_cast<int>(fitting), 1, kCoarseReadings);
}

std::vector<Times> Bench::time_steps(const std::vector<Lineup>& lineups, int turns) {
  Sequences sequences = line_up(lineups, true);
  if (length_ > 4 * kLongRun) turns = (turns + 2) / 3;
  Progress::Phase phase(toolkit_.progress, "timing tactics", turns * std::ssize(lineups));
  std::vector<std::vector<Times>> runs(lineups.size());
  for (int turn = 0; turn < turns; turn++) {
    for (size_t k = 0; k < lineups.size(); k++, phase.advance()) {
      allow_interrupt();
      if (length_ < kLongRun) measure(sequences.all[k]);  // Its code may stay in the caches.
      for (int left = readings_in_turn(); left > 0; left--) {
        Times& times = runs[k].emplace_back(steps_.size());
        for (size_t n = 0; double time : measure(sequences.all[k]))
          times[sequences.launched[k][n++]] = time;
      }
    }
  }
  return mapped(runs, [&](const auto& own) { return typical_times(own, tick_); });
}

Times Bench::time_runs(const std::vector<Lineup>& lineups, int turns) {
  Sequences sequences = line_up(lineups, false);
  const int replays = std::clamp(static_cast<int>(kLongRun / 1.5 / (length_ + 1)), 1, 20);
  Progress::Phase phase(toolkit_.progress, "timing tactics", turns * std::ssize(lineups));
  std::vector<Times> runs(turns);
  for (Times& run : runs) {
    for (Sequence& sequence : sequences.all) {
      allow_interrupt();
      time_replays(sequence, 1, stream_);
      run.push_back(time_replays(sequence, replays, stream_));
      phase.advance();
    }
  }
  return typical_times(runs, 0);  // The host's clock is fine enough.
}

}  // namespace kiln::cuda
