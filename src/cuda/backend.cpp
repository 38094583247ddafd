#include "cuda/backend.h"

#include "cuda/codegen/attention.h"
#include "cuda/launcher.h"
#include "cuda/tactics/recurrence_variants.h"
#include "cuda/tuner.h"

namespace kiln::cuda {
namespace {

// A driver runs no code from a later major version of CUDA.
const Code* saved_code(const Options& options, const Architecture& architecture) {
  if (!options.code) return nullptr;
  const int version = driver().version();
  for (const Code& code : *options.code)
    if (code.arch == architecture.name() && code.toolkit <= version / 1000) return &code;
  return nullptr;
}

// Plans and kernels follow the card's figures, so a file's code fits only a plan for its own card.
// That serves any card of the architecture. But it may leave multiprocessors idle where their
// number differs, so there the engine is rebuilt if NVRTC is at hand.
Architecture as_saved(const Architecture& own, const Options& options) {
  const Code* saved = saved_code(options, own);
  if (!saved || !saved->card) return own;
  if (saved->card->multiprocessors != own.multiprocessors &&
      Jit(own, DiskCache({}), options.library_dirs).is_available())
    return own;
  Architecture planned = own.on(*saved->card);
  planned.multiprocessors_at_hand = own.multiprocessors;
  return planned;
}

Architecture architecture_for(const Options& options, const Device* device) {
  if (!device) return Architecture::named(*options.arch);
  return as_saved(
      options.arch ? device->hardware().standing_in_for(*options.arch) : device->architecture(),
      options);
}

Toolkit make_toolkit(const Options& options, Device* device) {
  const Architecture architecture = architecture_for(options, device);
  return {architecture,
          Jit(architecture, DiskCache(options.cache), options.library_dirs,
              saved_code(options, architecture)),
          device, options.library_dirs, options.tactics.value_or(std::vector<std::string>())};
}

std::vector<Kind*> all_kinds(Catalog& catalog) {
  std::vector<Kind*> kinds;
  for (Kind& kind : catalog.kinds()) kinds.push_back(&kind);
  return kinds;
}

class CudaBackend : public Backend {
 public:
  CudaBackend(const Options& options, Device& device)
      : options_(options), device_(device), toolkit_(make_toolkit(options, &device)) {}
  ~CudaBackend() override { last_scope_.enter(device_); }

  PassOptions pass_options() const override { return cuda::pass_options(toolkit_.architecture); }

  void compile(const Plan& plan, std::vector<Sizes> samples) override {
    const Device::Scope scope(device_);
    plan_ = &plan;
    samples_ = std::move(samples);
    prepare_.emplace(toolkit_, plan.prepare, plan.buffers, false);
    run_.emplace(toolkit_, plan.run, plan.buffers, true);
    prepare_->choose_by_estimate(all_kinds(*prepare_), {});
    assertion_ = Assertion::of(toolkit_, plan.run);
    const Code* saved = saved_code(options_, toolkit_.architecture);
    for (const Sizes& sizes : samples_) {
      if (saved) restore(*run_, sizes, *saved);
      if (options_.optimization_level == 0) run_->choose_by_estimate(all_kinds(*run_), sizes);
      if (options_.optimization_level > 0) tuner().recall(sizes);
    }
  }

  void tune(const Addresses& buffers, const Allocator& allocate, Stream stream) override {
    if (options_.optimization_level == 0) return;
    const Device::Scope scope(device_);
    for (const Sizes& sizes : samples_)
      tuner().tune(sizes, sizes == samples_[0], buffers, allocate, static_cast<CUstream>(stream));
  }

  std::unique_ptr<Launcher> bind(const std::vector<Step>& steps, Stage stage, const Sizes& sizes,
                                 Faults faults) override {
    const Device::Scope scope(device_);
    const bool runs = &steps == &plan_->run;
    const LaunchKit kit{toolkit_,
                        steps,
                        runs ? *run_ : *prepare_,
                        runs && toolkit_.overlaps_kernels(),
                        assertion_ ? &*assertion_ : nullptr,
                        spare_};
    return make_launcher(kit, stage, sizes, faults);
  }

  std::string tactic_name(int step, const Sizes& sizes) const override {
    const Step& s = plan_->run[step];
    if (s.op == Op::read || sizes(s.work()) <= 0) return "no kernel";
    const Device::Scope scope(device_);
    int first = step;
    while (plan_->run[first].joins) first--;
    if (const Built* run = run_->select_run(first, sizes);
        run && step < first + run->tactic->parts_served)
      return step == first ? run->tactic->name : "no kernel";
    return run_->select(step, sizes).tactic->name;
  }

  Code code() const {
    Code code;
    for (Catalog* catalog : {&*prepare_, &*run_}) record(*catalog, toolkit_, code);
    if (assertion_) record(assertion_->kernel(), toolkit_, code);
    return code;
  }

  std::string rebuild_note() const {
    const Architecture& gpu = toolkit_.architecture;
    if (gpu.multiprocessors != gpu.multiprocessors_at_hand)
      return fmt::format(
          "The engine's code is for a GPU with {} multiprocessors, and {} has {}. With NVRTC it "
          "would be rebuilt, and might run faster.",
          gpu.multiprocessors, device_.name(), gpu.multiprocessors_at_hand);
    if (!options_.code || toolkit_.jit.misses() == 0) return "";
    const auto held = mapped(*options_.code, [](const Code& code) {
      return fmt::format("{} from CUDA {}", code.arch, code.toolkit);
    });
    return fmt::format(
        "The engine was rebuilt for {} ({}), because {}.", device_.name(),
        toolkit_.architecture.name(),
        held.empty() ? "it holds no GPU code"
        : saved_code(options_, toolkit_.architecture)
            ? "some of its code is for another GPU, other libraries or another version of Kiln"
            : fmt::format("it holds code only for {}", fmt::join(held, " and ")));
  }

 private:
  Tuner tuner() {
    return {toolkit_, *plan_, *run_, DiskCache(options_.cache), options_.optimization_level};
  }

  Device::LastScope last_scope_;
  Options options_;
  Device& device_;
  Toolkit toolkit_;
  const Plan* plan_ = nullptr;
  std::vector<Sizes> samples_;
  std::shared_ptr<SpareRecordings> spare_ = std::make_shared<SpareRecordings>();
  mutable std::optional<Catalog> prepare_, run_;
  std::optional<Assertion> assertion_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (options.optimization_level < 0 || options.optimization_level > 5)
    fail<InputError>("optimization_level is {}, but must be 0 to 5", options.optimization_level);
  driver(options.library_dirs);
  return std::make_unique<CudaBackend>(options, Device::get(options.device));
}

Code code_of(const Backend& backend) { return dynamic_cast<const CudaBackend&>(backend).code(); }

std::string rebuild_note(const Backend& backend) {
  return dynamic_cast<const CudaBackend&>(backend).rebuild_note();
}

Code code_for(const Plan& plan, const std::vector<Sizes>& samples, const Options& options) {
  const Toolkit toolkit = make_toolkit(options, nullptr);
  Catalog prepare(toolkit, plan.prepare, plan.buffers, false),
      run(toolkit, plan.run, plan.buffers, true);
  prepare.choose_by_estimate(all_kinds(prepare), {});
  for (const Sizes& sizes : samples) run.choose_by_estimate(all_kinds(run), sizes);
  Code code;
  for (Catalog* catalog : {&prepare, &run}) record(*catalog, toolkit, code);
  if (const auto assertion = Assertion::of(toolkit, plan.run))
    record(assertion->kernel(), toolkit, code);
  return code;
}

PassOptions pass_options(const Architecture& architecture) {
  return {.fuses_attention =
              [=](DType dtype, int64_t head, int64_t value_head) {
                return architecture.multiplies(dtype) &&
                       (has_attention_kernel(dtype, head, value_head) ||
                        has_kernel_for_large_head(architecture, dtype, head));
              },
          .fuses_recurrence = [=](const Node& x) { return is_worth_fusing(x, architecture); },
          .multiplies_fp8 = architecture.multiplies(DType::e4m3),
          .multiplies_sparse = architecture.has_wgmma,
          .parallelism = architecture.multiprocessors};
}

PassOptions pass_options(const std::string& arch) {
  return pass_options(Architecture::named(arch));
}

std::vector<KernelReport> compile_offline(const Plan& plan, const Options& options,
                                          int candidates) {
  const Toolkit toolkit = make_toolkit(options, nullptr);
  std::vector<KernelReport> reports;
  for (const auto* steps : {&plan.prepare, &plan.run}) {
    Catalog catalog(toolkit, *steps, plan.buffers, steps == &plan.run);
    const Sizes sizes = hinted_sizes(*steps);
    std::vector<Catalog::Order> orders;
    for (Kind& kind : catalog.kinds()) {
      std::set<std::string> codes;
      for (const auto& tactic : catalog.shortlist(kind, sizes, steps == &plan.run ? candidates : 1))
        if (tactic->code.empty() || codes.insert(tactic->code).second)
          orders.push_back({&kind, tactic, &sizes});
    }
    for (const Built* built : catalog.build(orders))
      for (const Kernel& kernel : built ? built->kernels : std::vector<Kernel>())
        reports.push_back({built->tactic->name, kernel.source, kernel.image, kernel.shared_limit});
  }
  return reports;
}

std::vector<TacticList> list_tactics(const Plan& plan, const Options& options) {
  if (!options.arch) driver(options.library_dirs);
  const Toolkit toolkit =
      make_toolkit(options, options.arch ? nullptr : &Device::get(options.device));
  const Catalog catalog(toolkit, plan.run, plan.buffers, true);
  const Sizes sizes = hinted_sizes(plan.run);
  std::vector<TacticList> lists(plan.run.size());
  for (int i = 0; i < plan.run.size(); i++) {
    if (plan.run[i].op == Op::read) continue;
    for (const auto& tactic : catalog.shortlist(catalog.kind_of(i), sizes, Catalog::kAll))
      lists[i].emplace_back(tactic->name, tactic->estimate);
    if (!catalog.kind_of_run(i)) continue;
    for (const auto& tactic : catalog.shortlist(*catalog.kind_of_run(i), sizes, Catalog::kAll))
      if (tactic->parts_served) lists[i].emplace_back(tactic->name, tactic->estimate);
  }
  return lists;
}

}  // namespace kiln::cuda
