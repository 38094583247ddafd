// What the calls on one stream share: launchers for the sizes that have come.
#pragma once

#include <list>

#include "engine/engine.h"
#include "engine/scratch.h"

namespace kiln {

class Context {
 public:
  Context(Engine& engine, StreamKey key);

  void run(const Call& call);
  void wait(Stream stream) const;
  // Forgets all that depends on the addresses of weights.
  void reset();

 private:
  struct Result {
    int position = 0, buffer = kNone;
    Ints shape, strides;
  };
  // A launcher serves one address of the scratch memory.
  struct Placed {
    Address base = nullptr;
    std::unique_ptr<Launcher> launcher;
  };
  // A stage at fixed sizes.
  struct Binding {
    // The inputs' sizes, whether the call is checked, the addresses of live weights, and then the
    // scalars read so far.
    Ints key;
    Sizes sizes;
    Arena arena;
    std::vector<const Step*> entered;  // The host steps that began the bodies on the way here.
    Faults faults;
    std::list<Placed> placed;                 // The most recently used first.
    std::vector<Result> results;              // The outputs that this stage makes.
    std::vector<std::pair<int, int>> inputs;  // Buffer and position.
    Addresses addresses;                      // For the first of `placed`.
    int64_t peak_bytes = 0;                   // Over all stages of the last call that began here.

    Launcher& launcher() const { return *placed.front().launcher; }
    int64_t bytes() const { return arena.bytes() + launcher().scratch_bytes(); }
  };

  using Bindings = std::list<std::shared_ptr<Binding>>;        // The most recently used first.
  using Outputs = std::vector<std::tuple<int, int, Address>>;  // Position, buffer and address.

  // What it keeps for each of the engine's programs.
  struct Track {
    const Engine::Program& program;
    std::shared_ptr<uint32_t> fatal_fault;  // Where unchecked calls report an index out of range.
    std::vector<Bindings> bindings;         // By stage.
  };

  const Engine::Program& program() const { return track_->program; }
  // Sets the key and the track.
  void begin(const Call& call, bool is_checked);
  Binding bind(const Call& call, size_t stage, const Binding* previous) const;
  void enter(Binding& binding, const Step& host_step) const;
  std::shared_ptr<Binding> find(const Call& call, size_t stage, const Binding* previous);
  void place(Binding& binding, Stage stage, Address base) const;
  // Goes through the stages as the host steps direct. `visit(stage, previous, times)` gives the
  // binding of each. It must also launch it that many times, if the host is to read anything.
  template <class Visit>
  void walk(Stream stream, Visit visit);
  void run_captured(const Call& call);
  void run_stages(const Call& call, Scratch::Lease& scratch);
  void refuse_after_fatal_fault() const;
  void set_seed(const Call& call);
  void launch(Binding& binding, Stage stage, int64_t times, Address base, const Call& call,
              Outputs& outputs);
  void profile(const Binding& binding, Stage stage, Address scratch, const Call& call) const;
  int64_t scalar(const Binding& binding, const Step& step, Stream stream) const;

  Engine& engine_;
  std::shared_ptr<uint32_t> checked_fault_;  // Where checked calls report an index out of range.
  std::vector<Track> tracks_;
  Track* track_;  // These three are of the call under way, or of the last.
  Ints key_;
  bool is_checked_ = false;
  std::shared_ptr<Scratch> scratch_;
  Memory seed_;
};

}  // namespace kiln
