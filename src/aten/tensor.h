// Eager's tensors: windows on storage that may be shared and written. Reading one gives the pure
// value that it holds at that moment, so the graph needs no notion of aliasing.
#pragma once

#include "aten/sharing.h"
#include "aten/val.h"

namespace kiln::aten {

// What eager made of a tensor when the graph was traced.
struct Meta {
  DType dtype = DType::f32;  // Of each part, if it is complex.
  bool is_complex = false;
  Ints sizes, strides;
  int64_t offset = 0;
  bool is_static = true;         // Whether `sizes` hold for every call.
  bool depends_on_data = false;  // Then some of `sizes` are made up.
  bool is_cuda = false;

  // Its axes in memory, outermost first.
  Ints order() const;
  bool is_dense_in(const Ints& order) const;
};

// Keeps a storage in step with the tensor whose bytes it shows as another dtype.
class Mirror {
 public:
  virtual ~Mirror() = default;
  // The storage's value now: `stored`, unless the tensor has been written since.
  virtual Val current(Val stored) const = 0;
  // Gives the tensor the elements of `value` at which `changed` is true.
  virtual void write_back(Val value, Val changed) = 0;
};

struct Storage {
  Val value;
  Meta meta;  // Of the tensor that it was made for.
  bool has_meta = false, is_written = false;
  Value input = nullptr;
  // An input whose strides decided whether this storage is shared.
  Value sharing_decided_by = nullptr;
  // Eager shares it with another storage here, so a write could not reach all that it should.
  bool has_twin = false;
  // Common to the storages that may be one at other sizes than the traced ones.
  std::shared_ptr<Sharing> sharing;
  std::shared_ptr<Mirror> mirror;
};

class Tensor {
 public:
  Tensor() = default;
  // With storage of its own.
  explicit Tensor(Val value);

  Val read() const;
  void write(Val value) const;

  // `index` is written over axes_of(shape), and has one entry for each axis of this tensor.
  Tensor view(const Shape& shape, const Index& index) const;
  Tensor reshape(const Shape& shape) const;
  Tensor permute(const Ints& order) const;
  Tensor slice(int64_t axis, Expr start, Expr length, Expr step = 1) const;
  Tensor select(int64_t axis, Expr position) const;
  // This tensor and another view of its storage, side by side along a new last axis.
  Tensor paired_with(const Tensor& other) const;
  // The result of an op at which eager's strides choose between `view`, of this tensor, and a copy
  // of that. `distance` is one of those in sharing.h.
  using Distance = std::function<Expr(const Shape& shape, const Shape& strides)>;
  Tensor view_or_copy(const Tensor& view, bool was_view, const Distance& distance) const;
  // Makes this copy of `other` depend on the same choices between views and copies.
  void succeed(const Tensor& other);
  // Where element 0 lies in the storage, and each axis's step, if the storage is dense.
  Affine layout() const;
  // A window on the whole storage, given as eager gives it.
  Tensor with_layout(const Shape& shape, const Affine& layout) const;

  DType dtype() const { return storage_->value.dtype(); }
  const Shape& shape() const { return shape_; }
  int64_t rank() const { return shape_.size(); }
  Storage& storage() const { return *storage_; }
  const Meta& meta() const { return meta_; }
  void set_meta(const Meta& meta);
  bool is_whole() const;

 private:
  Shape storage_strides() const;
  std::function<void()> requirement(bool was_view, const Distance& distance) const;
  void rely_on_strides(Value input) const;

  std::shared_ptr<Storage> storage_;
  Shape shape_;
  Index index_;  // Into the storage's value.
  Meta meta_;
  int side_ = Sharing::kRoot;
};

}  // namespace kiln::aten
