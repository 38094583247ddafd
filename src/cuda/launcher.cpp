#include "cuda/launcher.h"

namespace kiln::cuda {
namespace {

// A graph of this many kernels outlasts the launch of the next, and is still quick to build.
constexpr int64_t kLaunchesOfTrips = 128;

class GraphLauncher : public Launcher {
 public:
  GraphLauncher(LaunchKit kit, Stage stage, Sizes sizes, Faults faults)
      : kit_(std::move(kit)),
        stage_(stage),
        sizes_(std::move(sizes)),
        faults_(faults),
        sequence_(device(), kit_.overlaps) {
    fill_for_calls(sequence_, 1);
  }
  ~GraphLauncher() override {
    last_scope_.enter(device());
    sequence_.retire(*kit_.spare);
  }

  int64_t scratch_bytes() const override {
    return sequence_.scratch_bytes() + round_up(8L * (stage_.end - stage_.begin + 1), 256);
  }

  // A shape that comes only once is not worth capturing a graph, nor one kernel patching it.
  void launch(const Addresses& buffers, Address scratch, Stream given) override {
    const Device::Scope scope(device());
    auto* stream = static_cast<CUstream>(given);
    const bool is_first = !std::exchange(has_run_, true);
    if (is_first) is_captured_ = is_being_captured(stream);
    const bool is_direct = (sequence_.place(buffers, scratch) && sequence_.launch_count() == 1) ||
                           is_captured_ || (is_first && !sequence_.adopt(*kit_.spare));
    is_direct ? sequence_.enqueue(stream) : sequence_.replay(stream);
  }

  // From the second call on, one graph holds many trips, whose kernels overlap as any others do.
  void repeat(const Addresses& buffers, Address scratch, Stream stream, int64_t times) override {
    if (has_run_ && !is_captured_ && times > 1) {
      const Device::Scope scope(device());
      if (!trips_) {
        const auto launches = std::max<int64_t>(sequence_.launch_count(), 1);
        trips_at_once_ = std::clamp<int64_t>(kLaunchesOfTrips / launches, 1, times);
        fill_for_calls(trips_.emplace(device(), kit_.overlaps), trips_at_once_);
      }
      trips_->place(buffers, scratch);
      for (; times >= trips_at_once_; times -= trips_at_once_)
        trips_->replay(static_cast<CUstream>(stream));
    }
    Launcher::repeat(buffers, scratch, stream, times);
  }

  std::vector<double> profile(const Addresses& buffers, Address scratch, Stream stream) override {
    const Device::Scope scope(device());
    if (!timed_) {
      marker_ = make_marker(kit_.toolkit);
      Patterns patterns;
      fill(timed_.emplace(device(), kit_.overlaps), patterns);
      timed_->time_steps(marker_);
    }
    timed_->place(buffers, scratch);
    const std::vector<double> measured = timed_->measure(static_cast<CUstream>(stream));
    std::vector<double> times(stage_.end - stage_.begin);
    for (size_t k = 0; k < measured.size(); k++) times[launched_[k] - stage_.begin] = measured[k];
    return times;
  }

 private:
  Device& device() const { return *kit_.toolkit.device; }

  using Patterns = std::map<const Kind*, std::optional<Pattern>>;  // Empty if it has no work.

  void fill(Sequence& sequence, Patterns& patterns) {
    launched_.clear();
    for (int i = stage_.begin; i < stage_.end; i++) {
      if (kit_.steps[i].op == Op::read) continue;
      const Built* run = kit_.catalog.select_run(i, sizes_);
      Kind& kind = run ? *kit_.catalog.kind_of_run(i) : kit_.catalog.kind_of(i);
      const auto [entry, is_new] = patterns.try_emplace(&kind);
      std::optional<Pattern>& pattern = entry->second;
      if (is_new && sizes_(kit_.steps[i].work()) > 0)
        pattern.emplace(kind.task, run ? *run : kit_.catalog.select(i, sizes_), sizes_);
      if (!pattern) continue;
      sequence.add(kit_.steps[i], *pattern, {.fault = faults_.word, .fault_code = fault_code(i)});
      launched_.push_back(i);
      if (run) i += run->tactic->parts_served - 1;
    }
  }

  void fill_for_calls(Sequence& sequence, int64_t times) {
    Patterns patterns;
    while (times-- > 0) fill(sequence, patterns);
    if (faults_.are_fatal && kit_.assertion)
      sequence.assert_no_fault(*kit_.assertion, faults_.word);
  }

  Device::LastScope last_scope_;
  LaunchKit kit_;
  Stage stage_;
  Sizes sizes_;
  Faults faults_;
  bool has_run_ = false;
  bool is_captured_ = false;   // A call that its caller captures has launchers of its own.
  std::vector<int> launched_;  // The steps that a sequence was given.
  Sequence sequence_;
  std::optional<Sequence> trips_;
  int64_t trips_at_once_ = 1;
  Kernel marker_;
  std::optional<Sequence> timed_;
};

// The collectives of a stage, which no graph may hold, and the graphs between them.
class Pieces : public Launcher {
 public:
  explicit Pieces(std::vector<std::unique_ptr<Launcher>> pieces) : pieces_(std::move(pieces)) {}

  int64_t scratch_bytes() const override {
    return std::ranges::max(mapped(pieces_, std::mem_fn(&Launcher::scratch_bytes)));
  }

  void launch(const Addresses& buffers, Address scratch, Stream stream) override {
    for (const auto& piece : pieces_) piece->launch(buffers, scratch, stream);
  }

  std::vector<double> profile(const Addresses& buffers, Address scratch, Stream stream) override {
    std::vector<double> times;
    for (const auto& piece : pieces_)
      times = joined(std::move(times), piece->profile(buffers, scratch, stream));
    return times;
  }

 private:
  std::vector<std::unique_ptr<Launcher>> pieces_;
};

}  // namespace

std::unique_ptr<Launcher> make_launcher(const LaunchKit& kit, Stage stage, const Sizes& sizes,
                                        Faults faults) {
  std::vector<std::unique_ptr<Launcher>> pieces;
  int begin = stage.begin;
  for (int end = begin + 1; end < stage.end; end++) {
    if (is_collective(kit.steps[end]) == is_collective(kit.steps[end - 1])) continue;
    pieces.push_back(std::make_unique<GraphLauncher>(kit, Stage{begin, end}, sizes, faults));
    begin = end;
  }
  pieces.push_back(std::make_unique<GraphLauncher>(kit, Stage{begin, stage.end}, sizes, faults));
  if (pieces.size() == 1) return std::move(pieces[0]);
  return std::make_unique<Pieces>(std::move(pieces));
}

bool is_being_captured(CUstream stream) {
  if (!stream) return false;  // The legacy default stream cannot be captured.
  CUstreamCaptureStatus status{};
  KILN_CU(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace kiln::cuda
