// Writes a loop's instructions as CUDA statements, each for a vector of neighbouring points.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

// A loop whose variables are cut into digits and lanes, so that its addresses are mostly affine.
class VectorLoop {
 public:
  struct Axis {
    int width = 1;  // How many neighbouring points a thread takes.
    Expr count;     // Of such vectors.
    Expr lane;      // The variable within a vector.
    Index digits;   // Of the vector's number, most significant first.
  };

  // A width for each dimension, outer ones first. It must divide the extent, and no instruction may
  // lie under two dimensions whose widths exceed 1.
  VectorLoop(const Loop& loop, const std::vector<int>& widths);

  // The dimension along which an instruction's value differs between lanes, if any.
  const Axis* varies_along(int i) const { return lanes_[i] == kNone ? nullptr : &axes[lanes_[i]]; }
  const Axis& inner(int domain) const { return axes[loop.outer.size() + domain]; }
  // How many bytes each access of a load or store takes if it moves whole vectors, else 0.
  int vector_bytes(int i) const;
  // The aligned vector that holds all lanes of a load which takes them in another order, or takes
  // some twice, as x[i / 2 * 2 + 1] does.
  struct Shuffle {
    Expr start;
    int elements, bytes;  // In the vector, and in each access.
  };
  std::optional<Shuffle> shuffle_of(int i) const;
  // For a load whose lanes lie apart: the loads, itself among them, that in each lane take the
  // elements of one aligned vector, in their order. Empty if there are none.
  std::vector<int> loads_across(int i) const;
  // The namespace of functions.cuh that holds the form of a map that its users can bear.
  const char* precision(int i) const;

  Loop loop;
  std::vector<Axis> axes;

 private:
  bool has_uniform_operands(int i) const;
  void find_lanes();
  void find_precision();
  std::vector<int> lanes_, users_;
  std::vector<bool> precise_;
};

// The values at one vector of points. Each is written when it is first asked for.
class Body {
 public:
  // What lies outside `domain` comes from `parent`. Names end with `suffix`.
  Body(Source& out, const VectorLoop& loop, Body* parent = nullptr, int domain = kNone,
       std::string suffix = {});

  // Reports the faults of this body and those within it only at the end of the current scope.
  void hold_faults();
  // Defines an axis's digits, given the name of the vector's number.
  void enter(const VectorLoop::Axis& axis, const std::string& number);
  // An expression for the instruction's value in lane `l`.
  std::string value(int i);
  // Takes an instruction as defined already, under `name_of(i)`.
  void assume(int i) { written_[i] = true; }
  std::string name_of(int i) const { return fmt::format("v{}{}", i, suffix_); }
  // Whether it is a load in this domain that needs no value from memory.
  bool is_plain_load(int i) const;
  // The type of a load of whole vectors.
  std::string pack_type(int i) const;
  // Writes such a load, or one that is the same for all lanes, once its name is declared.
  void fill(int i);
  // Writes this domain's stores, to be done where `condition` holds. It may be empty.
  void store_all(const std::string& condition);
  // Puts the vector of a 16-bit store in an array of floats, rounded as it is in memory.
  void copy_stored(int store, std::string_view array);

 private:
  void write(int i);
  void write_shuffled(int i, const VectorLoop::Shuffle& shuffle);
  void write_across(const std::vector<int>& loads);
  std::string expression(int i);
  std::string index(Expr e);
  std::string variable(const Atom* x);
  std::string address_of_vector(int i);
  void store(int i);

  Source& out_;
  const VectorLoop& vectors_;
  const Loop& loop_;
  Body* parent_;
  int domain_;
  std::string suffix_;
  bool holds_faults_ = false;
  std::vector<bool> written_;
  std::unordered_map<const Atom*, std::string> variables_;
};

// A lambda that applies `fn` to two values.
std::string combiner(Fn fn);

}  // namespace kiln::cuda
