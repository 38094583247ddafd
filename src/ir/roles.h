// What each operand of a matmul, a convolution or attention is for. Code asks a node or a step for
// an operand by its role, and never by its position.
#pragma once

#include <bit>

#include "base/common.h"

namespace kiln {

// A node keeps its operands in this order. ir/graph.h gives their shapes. To add a role, add it
// here, to the forms of its op in ir/roles.cpp, and to the op's check in ir/verify.cpp.
enum class Role : uint8_t {
  // Of a matmul or conv. A step of any other op but attention calls each of its inputs x too.
  x,
  w,
  bias,
  scale,
  group_scales,  // This and the next two are described in ir/packed_weights.h.
  sparse_values,
  sparse_positions,
  offsets,  // Of a grouped matmul: where each group of rows ends.
  state,    // Of a recurrence: what its first step starts from.

  // Of attention.
  query,
  key,
  value,
  mask,
  spans,
  sinks,

  result,  // What a step without an epilogue writes. No node has it.
};

// A set of roles.
class Roles {
 public:
  Roles() = default;
  Roles(std::initializer_list<Role> roles) {
    for (Role role : roles) add(role);
  }

  void add(Role role) { bits_ |= bit(role); }
  bool has(Role role) const { return bits_ & bit(role); }
  size_t size() const { return std::popcount(bits_); }
  // How many of the roles come before this one.
  int position_of(Role role) const { return std::popcount(bits_ & (bit(role) - 1)); }
  // The inverse of position_of.
  Role operator[](size_t position) const {
    uint32_t rest = bits_;
    while (position-- > 0) rest &= rest - 1;
    return static_cast<Role>(std::countr_zero(rest));
  }
  bool operator==(const Roles&) const = default;

 private:
  static uint32_t bit(Role role) { return uint32_t{1} << static_cast<int>(role); }
  static_assert(static_cast<int>(Role::result) < 32);

  uint32_t bits_ = 0;
};

enum class Op : uint8_t;

// The sets of roles that a node of this op may have. It is empty for an op without roles.
std::span<const Roles> forms_of(Op op);

// The roles that the text form names among a node's attributes. It implies the others by the number
// of operands that are left.
struct NamedRole {
  Role role;
  const char* name;
};
inline constexpr NamedRole kNamedRoles[] = {{Role::spans, "spans"}, {Role::sinks, "sinks"}};

}  // namespace kiln
