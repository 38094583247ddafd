#include "cuda/tactics/tensor_view.h"

namespace kiln::cuda {
namespace {

struct Encoding {
  explicit Encoding(const TensorView& view) {
    const DType dtype = view.operand.dtype;
    // TMA rounds to TF32, where wgmma would cut the low bits off.
    type = dtype == DType::f16    ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
           : dtype == DType::bf16 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
           : dtype == DType::f32  ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
           : dtype == DType::i32  ? CU_TENSOR_MAP_DATA_TYPE_INT32
                                  : CU_TENSOR_MAP_DATA_TYPE_UINT8;
    width = kSliceBytes / byte_size(dtype);
    for (int k = 0; const auto& [size, stride] : view.axes) {
      sizes[k] = stride ? size : 1;
      strides[k++] = stride && size > 1 ? stride * byte_size(dtype) : kAlignment;
    }
  }
  CUtensorMapDataType type;
  cuuint32_t width;
  cuuint64_t sizes[4], strides[4];
  void* placeholder = reinterpret_cast<void*>(1 << 20);  // NOLINT(performance-no-int-to-ptr)
};

}  // namespace

bool TensorView::is_valid() const {
  return std::ranges::all_of(axes, [&](const Axis& axis) {
    return axis.size > 0 && axis.size < int64_t{1} << 30 && axis.stride >= 0 &&
           axis.stride * byte_size(operand.dtype) < int64_t{1} << 40;
  });
}

bool TensorView::repeats() const {
  return std::ranges::any_of(axes, [](Axis axis) { return axis.stride == 0 && axis.size > 1; });
}

Launch::Map TensorView::tiled(const Sizes& sizes, std::array<int, 3> box, int row_bytes,
                              int step) const {
  const Encoding e(*this);
  cuuint32_t extents[4] = {e.width * row_bytes / kSliceBytes};
  box[0] *= step;
  std::ranges::copy(box, extents + 1);
  const cuuint32_t steps[] = {1, static_cast<cuuint32_t>(step), 1, 1};
  const CUtensorMapSwizzle swizzle = row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                       : CU_TENSOR_MAP_SWIZZLE_128B;
  Launch::Map m{{}, operand.slot, sizes(operand.offset) * byte_size(operand.dtype)};
  KILN_CU(cuTensorMapEncodeTiled, &m.map, e.type, 4, e.placeholder, e.sizes, e.strides + 1, extents,
          steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return m;
}

Launch::Map TensorView::pixels(const Sizes& sizes, int count, std::array<int, 2> lower,
                               std::array<int, 2> upper, std::array<int, 2> stride) const {
  const Encoding e(*this);
  cuuint32_t steps[] = {1, 1, 1, 1};
  std::ranges::copy(stride, steps + 1);
  Launch::Map m{{}, operand.slot, sizes(operand.offset) * byte_size(operand.dtype)};
  KILN_CU(cuTensorMapEncodeIm2col, &m.map, e.type, 4, e.placeholder, e.sizes, e.strides + 1,
          lower.data(), upper.data(), e.width, count, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return m;
}

TensorView image_view(const Operand& x, const Sizes& sizes) {
  TensorView view{x, {}};
  for (int k = 0; k < 4; k++)
    view.axes[k] = {sizes(x.shape[3 - k]), k ? sizes(x.strides[3 - k]) : 1};
  return view;
}

}  // namespace kiln::cuda
