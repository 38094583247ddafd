#include "plan/whole_epilogue.h"

namespace kiln {

Loop whole_epilogue(const Step& step) {
  const Loop& epilogue = step.loops[0];
  Loop loop{.outer = epilogue.outer};
  auto add = [&](const Instruction& x) {
    loop.code.push_back(x);
    return static_cast<int>(loop.code.size()) - 1;
  };
  int sum = add({.kind = Instruction::anchor, .slot = 0});
  for (auto [role, fn] : {std::pair(Role::scale, Fn::mul), std::pair(Role::bias, Fn::add)}) {
    const Operand& x = step.operand(role);
    if (!x) continue;
    const Expr address = x.offset + epilogue.outer[1].variable * x.strides[0];
    const int operand =
        add({.kind = Instruction::load, .dtype = x.dtype, .expr = address, .slot = x.slot});
    sum = add({Instruction::map, DType::f32, fn, {sum, operand}});
  }
  std::vector<int> moved_to;
  for (Instruction x : epilogue.code) {
    for (int& operand : x.in) operand = moved_to[operand];
    if (x.guard != kNone) x.guard = moved_to[x.guard];
    moved_to.push_back(x.kind == Instruction::anchor ? sum : add(x));
  }
  return loop;
}

}  // namespace kiln
