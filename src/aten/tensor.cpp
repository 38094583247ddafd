#include "aten/tensor.h"

namespace kiln::aten {

Ints Meta::order() const {
  Ints axes = sequence(0, std::ssize(sizes));
  // An axis of size 1 ties with its neighbour, and belongs inside it.
  std::ranges::stable_sort(axes, [&](int64_t a, int64_t b) {
    return std::pair(strides[a], sizes[a] > 1) > std::pair(strides[b], sizes[b] > 1);
  });
  return axes;
}

bool Meta::is_dense_in(const Ints& order) const {
  if (contains(sizes, 0)) return true;
  int64_t stride = 1;
  for (size_t k = order.size(); k-- > 0;) {
    if (sizes[order[k]] != 1 && strides[order[k]] != stride) return false;
    stride *= sizes[order[k]];
  }
  return true;
}

Tensor::Tensor(Val value)
    : storage_(std::make_shared<Storage>(Storage{value})),
      shape_(value.shape()),
      index_(axes_of(shape_)) {}

bool Tensor::is_whole() const {
  return shape_ == storage_->value.shape() && index_ == axes_of(shape_);
}

Val Tensor::read() const {
  if (storage_->sharing) storage_->sharing->note_read(side_);
  const Val all = storage_->mirror ? storage_->mirror->current(storage_->value) : storage_->value;
  return is_whole() ? all : all.view(shape_, index_);
}

void Tensor::write(Val value) const {
  Storage& s = *storage_;
  if (s.has_twin) fail<Unsupported>("it writes to memory that is also seen in another form");
  value = value.cast(dtype()).broadcast(shape_);
  if (is_empty(shape_)) return;
  s.is_written = true;
  if (s.sharing) s.sharing->note_write(side_);
  if (s.sharing_decided_by) rely_on_strides(s.sharing_decided_by);
  if (s.mirror) s.value = s.mirror->current(s.value);

  const Shape whole = s.value.shape();
  std::optional<Index> source;
  if (is_whole()) {
    source = index_;
  } else if (numel(shape_) == numel(whole)) {
    source = invert(flatten(index_, whole), shape_, flatten(axes_of(whole), whole));
  }
  s.value = source ? value.view(whole, *source) : scatter(s.value, value, index_);
  if (!s.mirror) return;
  const Val all = constant(value.builder(), 1, DType::b8, shape_);
  const Val none = constant(value.builder(), 0, DType::b8, whole);
  s.mirror->write_back(s.value, source ? all.like(1) : scatter(none, all, index_));
}

void Tensor::rely_on_strides(Value input) const {
  Values& sensitive = storage_->value.builder().graph().stride_sensitive;
  if (!contains(sensitive, input)) sensitive.push_back(input);
}

Tensor Tensor::view(const Shape& shape, const Index& index) const {
  Tensor result = *this;
  result.shape_ = shape;
  result.index_ = is_empty(shape) ? Index(index_.size()) : at(index_, shape_, index);
  return result;
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (shape == shape_) return *this;
  storage_->value.builder().require_equal(numel(shape_), numel(shape),
                                          "a reshape keeps the number of elements");
  const bool has_none = is_empty(shape) || is_empty(shape_);
  return view(shape, has_none ? Index(rank()) : reshape_index(shape_, shape));
}

Tensor Tensor::permute(const Ints& order) const {
  const Shape shape = picked(shape_, order);
  return view(shape, picked(axes_of(shape), inverse_order(order)));
}

Tensor Tensor::slice(int64_t axis, Expr start, Expr length, Expr step) const {
  const Shape shape = replaced(shape_, axis, length);
  const Index axes = axes_of(shape);
  return view(shape, replaced(axes, axis, start + axes[axis] * step));
}

Tensor Tensor::select(int64_t axis, Expr position) const {
  const Shape shape = without(shape_, {axis});
  return view(shape, inserted(axes_of(shape), axis, position));
}

Tensor Tensor::paired_with(const Tensor& other) const {
  ensure(storage_ == other.storage_, "the parts of a complex tensor lie apart");
  Tensor result = *this;
  result.shape_.push_back(2);
  const Expr part = axes_of(result.shape_).back();
  for (size_t k = 0; k < index_.size(); ++k)
    result.index_[k] = index_[k] + part * (other.index_[k] - index_[k]);
  return result;
}

Tensor Tensor::view_or_copy(const Tensor& view, bool was_view, const Distance& distance) const {
  Storage& s = *storage_;
  Tensor result = was_view ? view : Tensor(view.read());
  if (s.input) s.sharing_decided_by = result.storage_->sharing_decided_by = s.input;
  auto is_static = [](const Shape& shape) { return numel(shape).constant().has_value(); };
  if (is_empty(shape_) || (is_static(s.value.shape()) && is_static(shape_))) return result;
  if (!s.sharing) s.sharing = std::make_shared<Sharing>();
  result.storage_->sharing = s.sharing;
  result.side_ = s.sharing->branch(side_, requirement(was_view, distance));
  return result;
}

// It is seldom called, and must not hold the storage that holds it.
std::function<void()> Tensor::requirement(bool was_view, const Distance& distance) const {
  return [=, whole = storage_->value, meta = storage_->meta, shape = shape_, index = index_,
          unit = meta_.is_complex ? 2 : 1] {
    Ints order = meta.order();
    const bool is_dense = meta.is_dense_in(order);
    if (meta.is_complex) order.push_back(std::ssize(order));
    if (!is_dense || std::ssize(order) != whole.rank())
      fail<Unsupported>("a write depends on strides that are not known");
    const Expr offset = dot(index, dense_strides(whole.shape(), order));
    const Index origin(shape.size());
    const Shape strides = mapped(sequence(0, std::ssize(shape)), [&](int64_t k) {
      return (at(offset, shape, replaced(origin, k, 1)) - at(offset, shape, origin)) / unit;
    });
    const Expr far = distance(shape, strides);
    whole.builder().require_le(
        0, max(was_view ? -far : far - 1, -numel(shape)),
        was_view ? "the model writes to a reshaped view, which at this size would be a copy"
                 : "the model writes to a reshaped copy, which at this size would be a view");
  };
}

void Tensor::succeed(const Tensor& other) {
  storage_->sharing_decided_by = other.storage_->sharing_decided_by;
  storage_->sharing = other.storage_->sharing;
  side_ = other.side_;
}

Shape Tensor::storage_strides() const {
  const Meta& meta = storage_->meta;
  if (std::ssize(meta.sizes) != storage_->value.rank() || !meta.is_dense_in(meta.order()))
    fail<Unsupported>("it addresses the memory of a tensor that is not dense");
  if (storage_->input) rely_on_strides(storage_->input);
  return dense_strides(storage_->value.shape(), meta.order());
}

Affine Tensor::layout() const {
  auto layout = as_affine(dot(index_, storage_strides()), axes_of(shape_));
  if (!layout) fail<Unsupported>("the tensor's strides are not known");
  layout->offset = layout->offset + storage_->meta.offset;
  return *layout;
}

Tensor Tensor::with_layout(const Shape& shape, const Affine& layout) const {
  Tensor result = *this;
  result.shape_ = shape;
  if (is_empty(shape)) return result.view(shape, {});
  storage_strides();
  const Shape& whole = storage_->value.shape();
  const Ints order = storage_->meta.order();
  const Expr first = layout.offset - storage_->meta.offset;
  const Expr last = first + dot(mapped(shape, [](Expr n) { return n - 1; }), layout.strides);
  const char* reason = "as_strided stays inside the tensor that it is given";
  storage_->value.builder().require_le(0, first, reason);
  storage_->value.builder().require_le(last + 1, numel(whole), reason);
  const Expr offset = first + dot(axes_of(shape), layout.strides);
  result.index_ = picked(unflatten(offset, picked(whole, order)), inverse_order(order));
  return result;
}

void Tensor::set_meta(const Meta& meta) {
  meta_ = meta;
  if (!std::exchange(storage_->has_meta, true)) storage_->meta = meta;
}

}  // namespace kiln::aten
