#include "plan/pattern.h"

namespace kiln {

std::optional<StoredMatrix> stored_matrix(const Loop& epilogue, int slot) {
  const LoopPattern code(epilogue);
  std::vector<int> stores = code.all(Instruction::store);
  std::erase_if(stores, [&](int i) { return code[i].slot != slot; });
  if (epilogue.gated || stores.size() != 1) return std::nullopt;
  const Instruction& store = code[stores[0]];
  const Dimension &rows = epilogue.outer[0], &columns = epilogue.outer[1];
  if (store.guard != kNone || store.fn != Fn::none || !is_half(store.dtype) ||
      !columns.extent.constant() || columns.extent % 8 != 0)
    return std::nullopt;
  const auto affine = as_affine(store.expr, {rows.variable, columns.variable});
  if (!affine || affine->strides[1] != 1 || affine->strides[0] % 8 != 0 || affine->offset % 8 != 0)
    return std::nullopt;
  return StoredMatrix{stores[0], affine->offset, affine->strides[0]};
}

}  // namespace kiln
