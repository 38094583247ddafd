#include "cuda/runs.h"

#include "cuda/families.h"
#include "cuda/shortlist.h"

namespace kiln::cuda {
namespace {

class Apart : public Tactic {
 public:
  explicit Apart(double microseconds) {
    family = name = "apart";
    estimate = microseconds;
  }

  std::vector<Kernel> generate(const Task&, bool) const override { return {}; }
  std::vector<Launch> launches(const Task&, std::span<const Kernel>, const Sizes&) const override {
    return {};
  }
};

// A tactic whose estimate also counts the steps that it leaves to others.
class WithTheRest : public Tactic {
 public:
  WithTheRest(std::shared_ptr<const Tactic> own, double microseconds) : own_(std::move(own)) {
    static_cast<Tactic&>(*this) = *own_;
    estimate += microseconds;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    return own_->generate(task, wide);
  }
  bool accepts(const Task& task, const Sizes& sizes) const override {
    return own_->accepts(task, sizes);
  }
  int64_t scratch_bytes(const Task& task, const Sizes& sizes) const override {
    return own_->scratch_bytes(task, sizes);
  }
  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return own_->launches(task, kernels, sizes);
  }
  const Tactic* own() const { return own_.get(); }

 private:
  std::shared_ptr<const Tactic> own_;
};

const Composite* as_composite(const std::shared_ptr<const Tactic>& tactic) {
  const auto* whole = dynamic_cast<const WithTheRest*>(tactic.get());
  return whole ? dynamic_cast<const Composite*>(whole->own()) : nullptr;
}

}  // namespace

bool any_is_composite(const Tactics& tactics) { return std::ranges::any_of(tactics, as_composite); }

Tactics like_the_choices(Tactics all, const std::function<const Tactic*(int part)>& choice_of) {
  const Composite* best = nullptr;
  int most = 0;
  for (const auto& tactic : all) {
    const Composite* composite = as_composite(tactic);
    if (!composite) continue;
    int likeness = 0;
    for (int part = 0; part < composite->reused.size(); part++) {
      const Tactic* own = composite->reused[part].get();
      const Tactic* choice = choice_of(part);
      likeness += 2 * (own->code_name() == choice->code_name()) + (own->name == choice->name);
    }
    if (!best || likeness > most) std::tie(best, most) = std::tie(composite, likeness);
  }
  std::erase_if(all, [&](const auto& x) { return as_composite(x) && as_composite(x) != best; });
  return all;
}

Tactics tactics_of_run(const Task& task, const Sizes& sizes) {
  const std::vector<double> alone = mapped(task.step.parts, [&](const Step& part) {
    const Tactics own =
        propose_tactics({part, task.roles, task.architecture, task.library_dirs}, sizes);
    return std::ranges::min(own, {}, &Tactic::estimate)->estimate;
  });
  auto time_from = [&](int part) {
    return std::accumulate(alone.begin() + part, alone.end(), 0.0);
  };
  Tactics all{std::make_shared<Apart>(time_from(0))};
  for (const NamedFamily& family : kFamiliesOfRuns)
    for (const auto& tactic : family.propose(task, sizes))
      all.push_back(std::make_shared<WithTheRest>(tactic, time_from(tactic->parts_served)));
  return all;
}

}  // namespace kiln::cuda
