"""Corrects the example values and assertions that PyTorch's tracing gets wrong for a few ops."""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

UNIQUES = aten._unique2.default, aten.unique_dim.default, aten.unique_consecutive.default
_LAYERS = aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu
# For padded sequences, and for packed ones.
_RECURRENT, _PACKED = tuple(x.input for x in _LAYERS), tuple(x.data for x in _LAYERS)
_LIBRARIES: tuple[Any, ...] = torch.backends.cudnn, torch.backends.mkldnn


def _tensors_of(value: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def dtypes_of(value: Any) -> list[torch.dtype]:
    return [tensor.dtype for tensor in _tensors_of(value)]


def _recurrent_results(x: torch.Tensor, state: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """Returns empty tensors with the shapes and strides of a recurrent layer's results."""
    *_, is_bidirectional, is_batch_first = arguments
    states = _tensors_of(state)
    width = states[0].shape[2] * (2 if is_bidirectional else 1)
    output = torch.empty_permuted(
        (*x.shape[:2], width),
        (1, 0, 2) if is_batch_first else (0, 1, 2),
        dtype=x.dtype,
        device=x.device,
    )
    return output, *(x.new_empty(each.shape) for each in states)


def _packed_results(x: torch.Tensor, _: Any, state: Any, *flags: Any) -> tuple[torch.Tensor, ...]:
    states = _tensors_of(state)
    width = states[0].shape[2] * (2 if flags[-1] else 1)
    return x.new_empty(x.shape[0], width), *(x.new_empty(each.shape) for each in states)


def _autocast_dtypes(op: Any, x: torch.Tensor, state: Any, weights: Any, *flags: Any) -> Any:
    """The dtypes of eager's results under autocast, from one real step.

    They depend on the library that eager picks: cuDNN and oneDNN cast a whole layer, and PyTorch's
    own code only its matmuls.
    """
    dtype = torch.get_autocast_dtype(x.device.type)

    def zeros(like: torch.Tensor, *shape: int) -> Callable[[], torch.Tensor]:
        return functools.partial(torch.zeros, [*map(int, shape)], dtype=like.dtype, device=x.device)

    makers = (
        zeros(x, 1, 1, weights[0].shape[1]),
        tree_map(lambda each: zeros(each, each.shape[0], 1, each.shape[2]), state),
        [zeros(each, *each.shape) for each in weights],
    )

    def step() -> list[torch.dtype]:
        with torch.autocast(x.device.type, dtype), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The weights do not lie side by side.
            return dtypes_of(op(*tree_map(lambda make: make(), makers), *flags))

    with ThreadPoolExecutor(1) as pool:  # Another thread has none of the modes that trace.
        return pool.submit(step).result()


@contextlib.contextmanager
def _libraries_enabled(choice: list[bool]) -> Iterator[None]:
    def choose(flags: list[bool]) -> None:
        for library, is_enabled in zip(_LIBRARIES, flags, strict=True):
            with torch.backends.__allow_nonbracketed_mutation():
                library.enabled = is_enabled

    before = [library.enabled for library in _LIBRARIES]
    try:
        choose(choice)
        yield
    finally:
        choose(before)


@contextlib.contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """Traces a recurrent layer as one op. Stepping through it would fix the sequence length."""

    def kernel(op: Any, original: Callable[..., Any], x: torch.Tensor, *arguments: Any) -> Any:
        if not is_fake(x):
            return original(x, *arguments)
        results = (_packed_results if op in _PACKED else _recurrent_results)(x, *arguments)
        if op in _PACKED:  # Autocast treats both forms alike.
            op, arguments = op.overloadpacket.input, (*arguments[1:], False)
        if not torch.is_autocast_enabled(x.device.type):
            return results
        with _libraries_enabled(users_choice):  # Export has turned them off.
            dtypes = _autocast_dtypes(op, x, *arguments)
        return tuple(map(torch.Tensor.to, results, dtypes))

    users_choice = [library.enabled for library in _LIBRARIES]
    saved = {op: dict(op.py_kernels) for op in (*_RECURRENT, *_PACKED)}
    try:
        for op, kernels in saved.items():
            for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd):
                op.py_kernels[key] = functools.partial(kernel, op, kernels[key])
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in saved.items():
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


def unique_results(traced: Any, x: torch.Tensor, *_: Any, **__: Any) -> Any:
    """Corrects `unique`: its inverse and counts are int64, and `dim=-1` adds no axes."""
    return x.new_empty(traced[0].shape[: max(x.dim(), 1)]), *(each.long() for each in traced[1:])


def _lstm_results(traced: Any, *arguments: Any) -> Any:
    """Corrects the final states, which are traced with one axis too many."""
    return tuple(map(torch.Tensor.to, _recurrent_results(*arguments), dtypes_of(traced)))


def _bincount_result(traced: Any, x: Any, weights: Any = None, *_: Any, **__: Any) -> Any:
    """Corrects a weighted count, which is traced as an integer."""
    if weights is None:
        return traced
    return traced.to(torch.float32 if weights.dtype == torch.float32 else torch.float64)


# The ops whose results PyTorch 2.11 traces with the wrong dtype or rank.
_CORRECTIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(UNIQUES, unique_results),
    aten.lstm.input: _lstm_results,
    aten.bincount.default: _bincount_result,
}


def correct_examples(graph: fx.Graph) -> None:
    """Corrects `meta["val"]` of the ops in `_CORRECTIONS`, and of the nodes that use them."""
    changed: set[fx.Node] = set()
    for node in graph.nodes:
        op: Any = node.target
        example: Any = node.meta.get("val")
        if op in _CORRECTIONS:
            op = functools.partial(_CORRECTIONS[op], example)
        elif changed.isdisjoint(node.all_input_nodes):
            continue
        elif not isinstance(op, OpOverload) and op is not operator.getitem:
            continue
        if not (tensors := _tensors_of(example)):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        mode = tensors[0].fake_mode
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols():
            corrected = op(*args, **kwargs)
        if list(map(_type_of, _tensors_of(corrected))) != list(map(_type_of, tensors)):
            node.meta["val"] = corrected
            changed.add(node)


def _type_of(tensor: torch.Tensor) -> tuple[torch.dtype, str]:
    return tensor.dtype, str(tensor.shape)


def drop_offset_checks(graph: fx.Graph) -> None:
    """Removes export's assertion that a slice at a data-dependent position has an offset >= 0."""
    for offset in graph.find_nodes(op="call_function", target=aten.sym_storage_offset.default):
        for check in [x for x in offset.users if x.target is operator.ge and x.args[1] == 0]:
            if all(user.target is aten._assert_scalar.default for user in check.users):
                for node in *check.users, check:
                    graph.erase_node(node)
        if not offset.users:
            graph.erase_node(offset)


def _equals_an_inputs_size(size: Any) -> bool:
    """A size from data then inherits the assumption that an input's size is at least 2."""
    value = size.meta.get("val") if isinstance(size, fx.Node) else None
    if not isinstance(value, torch.SymInt):
        return False
    return value.node.expr in value.node.shape_env.backed_var_to_val


def is_mistaken_assertion(node: fx.Node) -> bool:
    """Whether `node` asserts a bound that tracing took for granted, and eager does not keep."""
    condition = node.args[0] if node.target is aten._assert_scalar.default else None
    if not isinstance(condition, fx.Node) or condition.target not in (operator.ge, operator.le):
        return False
    size: Any
    bound: Any
    size, bound = condition.args
    if condition.target is operator.ge and bound == 2 and _equals_an_inputs_size(size):
        return True
    if not isinstance(size, fx.Node) or size.target is not aten.sym_size.int:
        return False
    source: Any = size.args[0]
    if source.target is aten.masked_select.default and condition.target is operator.le:
        # The bound leaves out that the mask may broadcast the tensor.
        count = source.args[0].meta["val"].numel()
        return isinstance(count, int) and bool(bound == count)
    is_suppression = str(source.target) == "torchvision.nms.default"
    return is_suppression and condition.target is operator.ge and bool(bound == 2)
