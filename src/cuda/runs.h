// The tactics of a run of steps (plan/runs.h). One of them always leaves the steps apart.
#pragma once

#include "cuda/tactic.h"

namespace kiln::cuda {

// A tactic for a run that is made of its steps' own tactics, with side jobs.
struct Composite : Tactic {
  Tactics reused;  // For its first parts.
};

bool any_is_composite(const Tactics& tactics);
// Of the composite tactics, keeps the one that is most like what was chosen for the single steps.
// So a run costs the tuner few more kernels, and starts from the fastest. `all` is best first.
Tactics like_the_choices(Tactics all, const std::function<const Tactic*(int part)>& choice_of);

// Each estimate is for the whole run. The first tactic is the one that serves no part.
Tactics tactics_of_run(const Task& task, const Sizes& sizes);

}  // namespace kiln::cuda
