// Finds the sizes in a declared range for which a model needs another program.
//
// A program covers the sizes that meet its assumptions. Where one of its other requirements fails
// among those, the model itself fails, so no program is missing there.
#pragma once

#include "engine/signature.h"

namespace kiln {

class Coverage {
 public:
  static constexpr size_t kMostRegions = 64;

  // A symbol or a constant for each of the first sizes that `Signature::choose` takes. The hints
  // are the typical sizes.
  explicit Coverage(Shape declared) : declared_(std::move(declared)) {}

  // Of one program.
  void add(const Signature& signature);
  // Counts as covered all sizes that break at least those assumptions that these break.
  void give_up(const Ints& sizes);
  // Sizes that are not covered, as like the typical ones as can be. With `round`, multiples of a
  // power of two come before nearer sizes. Where conditions join axes with very many sizes between
  // them, it tries a sample.
  std::optional<Ints> find_gap(bool round) const;

  // Margins over the declared symbols.
  struct Region {
    std::vector<Expr> assumed, required;
    bool is_lost = false;  // It was given up.
  };

 private:
  Shape declared_;
  std::vector<Region> regions_;
};

}  // namespace kiln
