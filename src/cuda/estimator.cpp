#include "cuda/estimator.h"

namespace kiln::cuda {

Estimator::Estimator(Plan plan, const Architecture& architecture)
    : plan_(std::move(plan)),
      toolkit_{architecture, Jit(architecture, DiskCache({}), {}), nullptr},
      catalog_(toolkit_, plan_.run, plan_.buffers, true) {}

std::map<std::string, double> Estimator::estimates(int step, const Rates& rates) const {
  if (step < 0 || step >= std::ssize(plan_.run))
    fail<InputError>("there is no step {}: the plan has {}", step, plan_.run.size());
  if (plan_.run[step].op == Op::read) return {};
  Architecture architecture = toolkit_.architecture;
  architecture.rates = architecture.scaled(rates);
  const Task& usual = catalog_.kind_of(step).task;
  const Task task{usual.step, usual.roles, architecture, usual.library_dirs};
  std::map<std::string, double> result;
  for (const auto& tactic : propose_tactics(task, hinted_sizes(plan_.run)))
    result.emplace(tactic->name, tactic->estimate);
  return result;
}

}  // namespace kiln::cuda
