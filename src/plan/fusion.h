// Decides whether a group can run inside a given cluster's step. It can if each element that it
// reads from the cluster is one that the step has at hand at the same point of its loop.
// clusters.cpp chooses which cluster to ask.
#pragma once

#include "plan/planner.h"

namespace kiln::planning {

// Gives a matmul's or conv's cluster the loop of its epilogue, over rows and columns. `is_paired`
// is for a matmul that feeds a rotary embedding: see pairs.cpp.
void start_epilogue(Cluster& cluster, bool is_paired);

// Makes the group the first member of a cluster without an anchor, in the loop that suits it.
void start_loop(Cluster& cluster, const Group& group, const Layouts& layouts);

struct FusionCandidate {
  const Group& group;
  std::vector<Read> inner_reads;  // The group's reads of values that the cluster writes.
  bool is_only_reader = false;    // No other group reads the cluster's anchor.
};

// Adds the group to the cluster and returns true, or else leaves the cluster as it is.
bool try_fuse(Cluster& cluster, const FusionCandidate& candidate, const Layouts& layouts);

}  // namespace kiln::planning
