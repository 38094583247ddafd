"""Turns products with a sparse matrix that the model holds into gathers and sums.

The matrix `edges` becomes the weights `edges.rows`, `edges.columns` and `edges.values`.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx

from .._graph.capture import Capture
from .._graph.editor import Editor
from .._graph.nodes import op_name

aten = torch.ops.aten

# By op: the positions of its left and right factors.
_PRODUCTS = {
    **dict.fromkeys(["mm", "mv", "matmul", "_sparse_mm", "linear"], (0, 1)),
    **dict.fromkeys(["addmm", "_sparse_addmm"], (1, 2)),
}
_TRANSPOSES = "t", "transpose", "numpy_T", "mT"
# These keep the entries, though perhaps in another dtype or layout.
_COPIES = "alias detach clone coalesce to _to_copy to_sparse to_sparse_csr".split()


def is_sparse_matrix(x: Any) -> bool:
    is_sparse = isinstance(x, torch.Tensor) and "sparse" in str(x.layout)
    return is_sparse and x.dim() == 2 and x.dense_dim() == 0


def entries_of(matrix: torch.Tensor) -> dict[str, torch.Tensor]:
    entries = matrix.detach().to_sparse_coo().coalesce()
    rows, columns = (each.clone() for each in entries.indices())
    return {"rows": rows, "columns": columns, "values": entries.values().clone()}


@dataclasses.dataclass(frozen=True)
class _Matrix:
    rows: fx.Node
    columns: fx.Node
    values: fx.Node
    shape: tuple[int, ...]

    def transposed(self) -> _Matrix:
        return _Matrix(self.columns, self.rows, self.values, self.shape[::-1])


def without_sparse_matrices(capture: Capture) -> Capture:
    """A matrix that is used in any other way stays as it is, for PyTorch."""
    nodes = capture.gm.graph.find_nodes(op="placeholder")
    held = [n for n in nodes if is_sparse_matrix(capture.owned.get(n.name))]
    if not (held := [node for node in held if node.users and _has_known_uses(node)]):
        return capture
    editor = Editor(capture)
    for node in held:
        name, tensor = capture.names.get(node.name, node.name), capture.owned[node.name]
        parts = {key: editor.constant(f"{name}.{key}", x) for key, x in entries_of(tensor).items()}
        _replace_uses(editor, node, _Matrix(**parts, shape=tuple(tensor.shape)))
    return editor.finish()


def _name(node: fx.Node) -> str:
    space, name, *_ = *op_name(node.target).split("."), ""
    return name if space == "aten" and node.target is not aten._sparse_mm.reduce else ""


def _has_known_uses(source: fx.Node) -> bool:
    def is_known(user: fx.Node) -> bool:
        name = _name(user)
        if name in _TRANSPOSES or name in _COPIES:
            return user.args[0] is source and _has_known_uses(user)
        if name not in _PRODUCTS:
            return name == "to_dense"
        values = [x.meta["val"] for x in (*user.args, user) if isinstance(x, fx.Node)]
        is_only = sum(x.layout != torch.strided for x in values) == 1
        return is_only and any(user.args[k] is source for k in _PRODUCTS[name])

    return all(map(is_known, source.users))


def _replace_uses(editor: Editor, source: fx.Node, matrix: _Matrix) -> None:
    for user in source.users:
        name, result = _name(user), user.meta["val"]
        if name in _TRANSPOSES:
            is_same = name == "transpose" and (user.args[1] - user.args[2]) % 2 == 0  # type: ignore[operator]
            _replace_uses(editor, user, matrix if is_same else matrix.transposed())
            continue
        with editor.before(user):
            values = editor.call(aten.to.dtype, matrix.values, result.dtype)
            own = dataclasses.replace(matrix, values=values)
            if name == "to_dense":
                zeros = editor.call(aten.new_zeros.default, values, list(own.shape))
                places = [own.rows, own.columns]
                editor.replace(user, editor.call(aten.index_put.default, zeros, places, values))
            elif name in _PRODUCTS:
                editor.replace(user, _product(editor, user, source, own))
        if name in _COPIES:
            _replace_uses(editor, user, own)


def _product(editor: Editor, node: fx.Node, source: fx.Node, matrix: _Matrix) -> fx.Node:
    name, dtype = _name(node), node.meta["val"].dtype
    args: Any = node.args
    left, right = (args[k] for k in _PRODUCTS[name])
    dense = editor[right if left is source else left]
    rank = dense.meta["val"].dim()
    if name == "linear":  # Its right factor comes transposed.
        if left is source:
            dense = editor.call(aten.t.default, dense)
        else:
            matrix = matrix.transposed()
    if left is source:
        total = _applied(editor, matrix, dense, max(rank - 2, 0))
    else:
        total = _applied(editor, matrix.transposed(), dense, rank - 1)

    if name == "linear" and len(args) > 2 and args[2] is not None:
        total = editor.call(aten.add.Tensor, total, editor[args[2]])
    elif name.endswith("addmm"):
        total = editor.call(aten.mul.Tensor, total, node.kwargs.get("alpha", 1))
        if beta := node.kwargs.get("beta", 1):
            total = editor.call(aten.add.Tensor, total, editor[args[0]], alpha=beta)
    return editor.call(aten.to.dtype, total, dtype)


def _applied(editor: Editor, matrix: _Matrix, x: fx.Node, axis: int) -> fx.Node:
    """Multiplies the vectors along one axis of `x` by the matrix. Sums have at least 32 bits."""
    example = x.meta["val"]
    wide = (
        torch.promote_types(example.dtype, torch.float32) if example.is_floating_point() else None
    )
    x = editor.call(aten.to.dtype, x, wide or example.dtype)
    count, later_axes = matrix.values.meta["val"].shape[0], example.dim() - 1 - axis
    factors = editor.call(aten.reshape.default, matrix.values, [count, *[1] * later_axes])
    terms = editor.call(aten.index_select.default, x, axis, matrix.columns)
    terms = editor.call(aten.mul.Tensor, terms, factors)
    zeros = editor.call(aten.zeros_like.default, editor.call(aten.slice.Tensor, x, axis, 0, 1))
    shape = [matrix.shape[0] if k == axis else -1 for k in range(example.dim())]
    zeros = editor.call(aten.expand.default, zeros, shape)
    return editor.call(aten.index_add.default, zeros, axis, matrix.rows, terms)
