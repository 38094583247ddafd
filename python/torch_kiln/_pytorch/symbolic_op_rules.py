"""The ops whose tracing would fix or bound a size, and how symbolic_ops.py traces each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from .packed_sequences import pack, unpack

Arguments = dict[str, Any]
NUMBERS = torch.SymInt, torch.SymFloat
# A slice's bound of this size or more means its end.
_FAR = 2**31 - 1


def _pooled(rank: int, given: Arguments) -> Sequence[Any]:
    def each(name: str) -> Sequence[Any]:
        values = given.get(name, [1]) or given["kernel_size"]
        return list(values) * (rank // len(values))

    counts = []
    windows = map(each, ("kernel_size", "stride", "padding", "dilation"))
    for size, taps, step, pad, gap in zip(given["self"].shape[-rank:], *windows, strict=True):
        room = size + 2 * pad - (taps - 1) * gap - 1
        if given["ceil_mode"]:  # The last window may hang over the padding, but starts before it.
            room = room + torch.sym_min(step - 1, (taps - 1) * gap - pad)
        counts.append(room // step + 1)
    return *given["self"].shape[:-rank], *counts


def _adapted(rank: int, given: Arguments) -> Sequence[Any]:
    return *given["self"].shape[:-rank], *given["output_size"]


def _taken_along(given: Arguments) -> Sequence[Any]:
    x, indices, axis = given["self"], given["indices"], given["dim"]
    if axis is None:
        return [indices.numel()]
    others = list(x.shape)
    others[axis] = 1
    return tuple(torch.broadcast_shapes(others, indices.shape))


def _distances(given: Arguments) -> Sequence[Any]:
    a, b = given["x1"].shape, given["x2"].shape
    return *torch.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-2]


def _kronecker(given: Arguments) -> Sequence[Any]:
    a, b = given["self"].shape, given["other"].shape
    ones = [1] * abs(len(a) - len(b))
    pairs = zip(reversed([*ones, *a]), reversed([*ones, *b]), strict=False)
    return [m * n for m, n in pairs][: max(len(a), len(b))][::-1]


# The shape of each op's results. A call needs a stand-in if one of its numbers is symbolic.
SHAPES: dict[str, Callable[[Arguments], Sequence[Any]]] = {
    **{
        pool.format(rank): functools.partial(shape, rank)
        for rank in (1, 2, 3)
        for pool, shape in (
            ("avg_pool{}d", _pooled),
            ("max_pool{}d", _pooled),
            ("max_pool{}d_with_indices", _pooled),
            ("adaptive_max_pool{}d", _adapted),
        )
    },
    "adaptive_avg_pool1d": functools.partial(_adapted, 1),
    **dict.fromkeys(["linspace", "logspace"], lambda given: [given["steps"]]),
    **dict.fromkeys(
        [f"{kind}_window" for kind in ("bartlett", "blackman", "hamming", "hann")],
        lambda given: [given["window_length"]],
    ),
    "fft_fftfreq": lambda given: [given["n"]],
    "fft_rfftfreq": lambda given: [given["n"] // 2 + 1],
    "one_hot": lambda given: [*given["self"].shape, given["num_classes"]],
    "istft": lambda given: [*given["self"].shape[:-2], given["length"]],
    "affine_grid_generator": lambda given: [
        given["size"][0],
        *given["size"][2:],
        len(given["size"]) - 2,
    ],
}
# These also need one if an operand's size is symbolic, as does a pool with `ceil_mode`.
SHAPES_BY_OPERANDS = {
    "take_along_dim": _taken_along,
    "cdist": _distances,
    "kron": _kronecker,
}


# With one sparse factor, these have no rule for symbolic sizes. Each has the op that it amounts to.
SPARSE_PRODUCTS = {
    **{name: name for name in ("mm", "mv", "matmul", "addmm", "linear")},
    **{"spmm": "mm", "dsmm": "mm", "_sparse_mm": "mm", "_sparse_addmm": "addmm"},
}


def _sections(x: Tensor, count: Any, dim: int = 0) -> Any:
    if type(count) is not int or not free_symbols(size := x.shape[dim]):
        return NotImplemented
    return x.split_with_sizes([(size + count - 1 - k) // count for k in range(count)], dim)


def _from_sizes(data: Any, dtype: Any = None, device: Any = None) -> Any:
    if not any(isinstance(x, NUMBERS) for x in tree_leaves(data)):
        return NotImplemented
    return torch._refs.tensor(data, dtype=dtype, device=device)


def _new_from_sizes(x: Tensor, data: Any, dtype: Any = None, device: Any = None) -> Any:
    return _from_sizes(data, dtype or x.dtype, device or x.device)


def _fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Any:
    if wrap or x.dim() != 2 or not free_symbols(x):
        return NotImplemented
    x.diagonal().fill_(value)
    return x


def _shape_as_tensor(x: Tensor) -> Any:
    if free_symbols(x.shape):
        return torch._refs.tensor(list(x.shape), dtype=torch.int64, device="cpu")
    return torch.tensor(list(x.shape), dtype=torch.int64, device="cpu")


def _cut_by_tensors(x: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]] | None:
    """Applies the slices whose bounds are tensors, and returns the view and the index for it."""
    items = list(index) if isinstance(index, tuple) else [index]

    def is_by_tensor(item: Any) -> bool:
        return isinstance(item, slice) and any(map(torch.is_tensor, (item.start, item.stop)))

    def axes_taken(item: Any) -> int:
        if torch.is_tensor(item) and item.dtype in (torch.bool, torch.uint8):
            return item.dim()
        return 0 if item is None or item is ... or isinstance(item, bool) else 1

    if not any(map(is_by_tensor, items)):
        return None
    axis = 0
    for k, item in enumerate(items):
        if is_by_tensor(item):
            bounds = [n.item() if torch.is_tensor(n) else n for n in (item.start, item.stop)]
            x = torch.ops.aten.slice.Tensor(x, axis, *bounds, 1 if item.step is None else item.step)
            items[k] = slice(None)
        axis += x.dim() - sum(map(axes_taken, items)) if item is ... else axes_taken(item)
    return x, tuple(items)


def _get_item(x: Tensor, index: Any) -> Any:
    cut = _cut_by_tensors(x, index)
    return NotImplemented if cut is None else cut[0][cut[1]]


def _set_item(x: Tensor, index: Any, value: Any) -> Any:
    cut = _cut_by_tensors(x, index)
    return NotImplemented if cut is None else cut[0].__setitem__(cut[1], value)


# Stand-ins give no views and take no nested data, so these are spelled with other ops.
SPELLINGS: dict[str, Callable[..., Any]] = {
    "tensor_split": _sections,
    "fill_diagonal_": _fill_diagonal,
    "as_tensor": _from_sizes,
    "new_tensor": _new_from_sizes,
    "_shape_as_tensor": _shape_as_tensor,
    "__getitem__": _get_item,
    "__setitem__": _set_item,
    "_pack_padded_sequence": pack,
    "_pad_packed_sequence": unpack,
}


def clamped_bound(bound: Any, size: Any) -> Any:
    """Clamps a slice's constant bound to a symbolic size.

    Otherwise PyTorch assumes that the bound stays on the same side of the size as in the example.
    """
    if type(bound) is not int or abs(bound) >= _FAR or type(size) is int:
        return bound
    if size.node.hint is None or statically_known_true(size >= abs(bound)):
        return bound
    return torch.sym_min(bound, size) if bound > 0 else torch.sym_max(size + bound, 0)
