#include "cli/self_test.h"

#include <deque>
#include <random>

#include "base/parallel.h"
#include "cli/cli.h"
#include "engine/engine.h"
#include "ir/text.h"

namespace kiln::cli {
namespace {

using runtime::Tensor;
using Tensors = std::vector<Tensor>;

// The first call launches directly, the second records a graph, and the third replays that.
constexpr int kCalls = 3;
constexpr size_t kLongestReason = 300;

// Sums of products of small whole numbers are exact in any order, so one wrong term shows.
Tensor made_up(const Port& port, double unit, std::minstd_rand& random) {
  const Ints shape = Sizes()(port.shape);
  const bool is_real = is_float(port.dtype);
  Tensor x = runtime::empty_on_host(is_real ? DType::f64 : DType::i64, shape);
  for (int64_t k = 0; k < x.bytes() / 8; k++) {
    const auto draw = static_cast<int64_t>(random() >> 8);
    if (is_real) {
      static_cast<double*>(x.data)[k] = unit * static_cast<double>(draw % 5 - 2);
    } else {
      static_cast<int64_t*>(x.data)[k] = port.dtype == DType::u8   ? draw % 256
                                         : port.dtype == DType::b8 ? draw % 2
                                                                   : draw % 5 - 2;
    }
  }
  return runtime::converted(x, port.dtype, port.name);
}

// An engine with the machine that it runs on.
class Runner {
 public:
  Runner(const Graph& graph, const BuildOptions& options)
      : machine_(options.cuda ? Machine::gpu(options.cuda->device, {}) : Machine::host()),
        engine_(graph, [this](int64_t bytes) { return machine_.allocate(bytes); }, options) {}

  std::string describe() const { return engine_.describe(); }

  void load(const Tensors& weights) {
    const std::vector<Source> sources =
        mapped(weights, [](const Tensor& w) { return Source{static_cast<Address>(w.data), true}; });
    engine_.load({sources}, nullptr);
  }

  // Gives the only output, on the host.
  Tensor run(const Tensors& inputs) {
    Ints sizes;
    std::vector<Memory> placed;
    for (const Tensor& x : inputs) {
      sizes = joined(sizes, x.shape);
      placed.push_back(place(x));
    }
    Tensor y;
    Memory result;
    auto make_output = [&](int, const Ints& shape, const Ints&) {
      y = runtime::empty_on_host(engine_.signature().outputs[0].dtype, shape);
      std::memset(y.data, 0xff, y.bytes());  // What a kernel leaves unwritten must not be right.
      return (result = place(y)).get();
    };
    const Addresses addresses = mapped(placed, [](const Memory& each) { return each.get(); });
    engine_.run(
        {.sizes = sizes, .inputs = addresses, .make_output = make_output, .is_checked = true});
    machine_.copy(y.data, result.get(), y.bytes(), nullptr);
    machine_.wait(nullptr);
    return y;
  }

 private:
  Memory place(const Tensor& x) {
    Memory memory = machine_.allocate(x.bytes());
    machine_.copy(memory.get(), x.data, x.bytes(), nullptr);
    return memory;
  }

  Machine& machine_;
  Engine engine_;
};

// A problem with its data, and the host target's answers.
struct Case {
  explicit Case(const Problem& given) : problem(given), graph(parse(given.graph)) {
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): runs should be alike.
    auto draw = [&](const Port& port) { return made_up(port, problem.unit, random); };
    const Signature signature(graph);
    Runner oracle(graph, {.oracle = true});
    oracle.load(weights = mapped(signature.weights, draw));
    for (int call = 0; call < kCalls; call++)
      answers.push_back(oracle.run(inputs.emplace_back(mapped(signature.inputs, draw))));
  }

  const Problem& problem;
  Graph graph;
  Tensors weights, answers;
  std::vector<Tensors> inputs;  // Of each call.
};

// The largest difference as a share of the largest answer. Integers have to be equal.
double error_of(const Tensor& y, const Tensor& answer) {
  if (!is_float(y.dtype)) return std::memcmp(y.data, answer.data, y.bytes()) == 0 ? 0 : 1;
  const Tensor a = runtime::converted(y, DType::f64, ""),
               b = runtime::converted(answer, a.dtype, "");
  double worst = 0, largest = 0;
  for (int64_t k = 0; k < a.bytes() / 8; k++) {
    const double right = static_cast<const double*>(b.data)[k];
    const double difference = std::abs(static_cast<const double*>(a.data)[k] - right);
    if (std::isnan(difference)) return difference;
    worst = std::max(worst, difference);
    largest = std::max(largest, std::abs(right));
  }
  return worst / largest;
}

enum Outcome : uint8_t { kPassed, kFailed, kSkipped };

// One tactic on one problem.
struct Trial {
  const Case* given;
  std::string tactic;  // Empty if the tuner chooses.
  int turn = 0;        // How many trials of its family on its problem come before it.
  std::unique_ptr<Runner> runner;
  Outcome outcome = kPassed;
  std::string reason;

  std::string family() const {
    return tactic.empty() ? "tuner" : tactic.substr(0, tactic.find(' '));
  }

  void build(cuda::Options options) try {
    options.optimization_level = tactic.empty() ? 3 : 0;
    if (!tactic.empty()) options.tactics = {{tactic}};
    runner = std::make_unique<Runner>(given->graph, BuildOptions{.cuda = options});
    ensure(runner->describe().find(tactic) != std::string::npos, "the engine does not use it");
  } catch (const Error& error) {
    end(error);
  }

  void run() try {
    if (outcome != kPassed) return;
    runner->load(given->weights);
    for (int call = 0; call < kCalls; call++) {
      const double error = error_of(runner->run(given->inputs[call]), given->answers[call]);
      ensure(error <= given->problem.tolerance, "call {} has an error of {:.2g}", call + 1, error);
    }
  } catch (const Error& error) {
    end(error);
  }

  // Engines do without a library that is missing, or that declines the work.
  void end(const Error& error) {
    reason = without_paths(error.what()).substr(0, kLongestReason);
    const bool is_library = family() == "cublaslt" || family() == "cudnn" || family() == "cufft";
    const bool is_missing = reason.find("could not be loaded") != reason.npos;
    const bool declines = dynamic_cast<const Unsupported*>(&error) != nullptr;
    outcome = is_library && (is_missing || declines) ? kSkipped : kFailed;
  }
};

// One tactic for each combination of features, which is what a name says without its numbers.
void add_trials(const Case& given, const cuda::Options& options, std::vector<Trial>& to) {
  if (given.problem.is_tuned) return to.push_back({&given});
  std::set<std::string> seen;
  std::map<std::string, int> turns;
  for (const cuda::TacticList& step : list_tactics(given.graph, options)) {
    for (const auto& [name, estimate] : step) {
      std::string features = name.substr(0, name.find(';'));
      std::erase_if(features, [](char c) { return '0' <= c && c <= '9'; });
      if (!seen.insert(features).second) continue;
      Trial& trial = to.emplace_back(&given, name);
      trial.turn = turns[trial.family()]++;
    }
  }
}

// A fault in a kernel ends the context, and all that comes after it would fail too.
bool is_alive(const cuda::Options& options) try {
  Machine::gpu(options.device, {}).wait(nullptr);
  return true;
} catch (const Error&) {
  return false;
}

class Report {
 public:
  void add(const Trial& trial) {
    counts_[trial.family()][trial.outcome]++;
    total_[trial.outcome]++;
    // A library is apt to be skipped for the same reason each time.
    if (trial.outcome == kPassed ||
        (trial.outcome == kSkipped && !said_.insert(trial.reason).second))
      return;
    say(fmt::format("{}  {}: {}\n      {}\n", trial.outcome == kFailed ? "FAIL" : "skip",
                    trial.given->problem.name, trial.tactic.empty() ? "tuned" : trial.tactic,
                    printable(trial.reason)));
  }

  // Gives whether none failed.
  bool finish(int64_t proposed, double seconds) const {
    for (const auto& [family, counts] : counts_) {
      const char* verdict = counts[kFailed] ? "FAIL" : counts[kPassed] ? "ok" : "skip";
      say(fmt::format("{:6}{:12}{}\n", verdict, family, text_of(counts)));
    }
    const int64_t left = proposed - std::reduce(total_.begin(), total_.end());
    say(fmt::format("\nThe self-test {} in {:.0f} s: {}{}.\n",
                    total_[kFailed] ? "FAILED" : "passed", seconds, text_of(total_),
                    left ? fmt::format(", {} not run", left) : ""));
    return total_[kFailed] == 0;
  }

 private:
  using Counts = std::array<int, 3>;  // By outcome.

  static std::string text_of(const Counts& counts) {
    std::string text = fmt::format("{} passed", counts[kPassed]);
    if (counts[kFailed]) text += fmt::format(", {} failed", counts[kFailed]);
    if (counts[kSkipped]) text += fmt::format(", {} skipped", counts[kSkipped]);
    return text;
  }

  std::map<std::string, Counts> counts_;
  Counts total_{};
  std::set<std::string> said_;
};

}  // namespace

bool self_test(int device, const std::vector<std::string>& library_dirs, double seconds) {
  const double start = seconds_now();
  const cuda::Options options{.device = device, .library_dirs = library_dirs};
  std::deque<Case> cases;
  std::vector<Trial> trials;
  for (const Problem& problem : self_test_problems())
    add_trials(cases.emplace_back(problem), options, trials);
  std::ranges::stable_sort(trials, {}, &Trial::turn);
  say(fmt::format("\nKernels on {} problems, against the host target:\n", cases.size()));

  Report report;
  // Compiling takes nearly all the time, so each core does that for one trial of a batch.
  for (std::span<Trial> left = trials; !left.empty();) {
    if (left[0].turn > 0 && seconds_now() - start > seconds) break;
    const std::span<Trial> batch = left.first(std::min<size_t>(left.size(), hardware_threads()));
    left = left.subspan(batch.size());
    parallel_for(std::ssize(batch), hardware_threads(),
                 [&](int64_t k) { batch[k].build(options); });
    for (Trial& trial : batch) {
      trial.run();
      trial.runner.reset();
      report.add(trial);
      if (trial.outcome == kPassed || is_alive(options)) continue;
      say("      That has ended the GPU's context, so nothing more can run.\n");
      report.finish(std::ssize(trials), seconds_now() - start);
      return false;
    }
  }
  return report.finish(std::ssize(trials), seconds_now() - start);
}

// A path may hold spaces, so all goes from the word with the first separator to the last separator.
std::string without_paths(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
    text.remove_prefix(line.size());
    const std::string_view before_link = line.substr(0, line.find("https://"));
    if (const size_t first = before_link.find_first_of("/\\"); first != line.npos) {
      result += line.substr(0, line.find_last_of(" '\"(", first) + 1);
      line.remove_prefix(before_link.find_last_of("/\\") + 1);
    }
    result += line;
  }
  return result;
}

}  // namespace kiln::cli
