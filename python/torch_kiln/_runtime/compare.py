"""Calls modules without changing their state, and measures how far two results differ."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Set
from typing import Any

import torch

from .._pytorch.internals import pytree
from .engine import EngineModule
from .objects import opened

# The relative L2 error that counts as agreement, by the coarsest float type in use.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.half: 1e-2, torch.bfloat16: 5e-2}


def tolerance_for(dtypes: Set[torch.dtype]) -> float:
    return max((_TOLERANCES[each] for each in dtypes & _TOLERANCES.keys()), default=0.0)


def call_apart(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """Calls a module on copies of the inputs, and restores its state.

    Returns the result, and the copies as the call left them.
    """
    args, kwargs = cloned((args, kwargs))
    with keeping_state(module):
        return cloned(module(*args, **kwargs)), args, kwargs


def have_same_bits(held: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether `value`, on the device and in the dtype of `held`, has the same elements."""
    a, b = (x.to(held).resolve_conj().contiguous().view(-1) for x in (held, value))
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def same_draws() -> Any:
    """Returns a context that restores the random generators at its end."""
    return torch.random.fork_rng(
        range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    )


def are_alike(actual: Any, expected: Any, model: torch.nn.Module) -> bool:
    """Whether two results of the model differ by no more than its rounding."""
    tensors = [
        *filter(torch.is_tensor, pytree.tree_leaves((actual, expected))),
        *model.parameters(),
    ]
    # A GPU may round to TF32, which has the mantissa of float16.
    dtypes = {x.dtype for x in tensors} | {torch.half for x in tensors if x.is_cuda}
    return difference(actual, expected) <= tolerance_for(dtypes)


def difference(actual: Any, expected: Any) -> float:
    """The largest relative L2 error of any leaf. Integers and non-finite values must be equal."""
    actual, expected = (pytree.tree_leaves(opened(each)) for each in (actual, expected))
    if len(actual) != len(expected):
        return math.inf
    return max(map(_leaf_difference, actual, expected), default=0.0)


def _leaf_difference(actual: Any, expected: Any) -> float:
    if not isinstance(expected, torch.Tensor):
        return 0.0 if actual == expected else math.inf
    if actual.shape != expected.shape:
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0 if torch.equal(actual.cpu(), expected.cpu()) else math.inf
    wide = torch.promote_types(expected.dtype, torch.float64)
    a, e = (x.to(expected.device, wide) for x in (actual, expected))
    gap = (a - e).where((a != e) & ~(a.isnan() & e.isnan()), 0).norm()
    error = float(gap and gap / e[e.isfinite()].norm())
    return math.inf if math.isnan(error) else error


def cloned(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


@contextlib.contextmanager
def keeping_state(module: torch.nn.Module) -> Iterator[None]:
    """Undoes the writes that calls make to the module's buffers."""
    owners = (each for each in module.modules() if not isinstance(each, EngineModule))
    saved = [
        (owner._buffers, name, x, x.clone())
        for owner in owners
        for name, x in owner.named_buffers(recurse=False)
        if x.layout == torch.strided
    ]
    try:
        yield
    finally:
        for table, name, tensor, before in saved:
            if table[name] is not tensor:
                table[name] = tensor
            if not torch.equal(tensor, before):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(before)
        if follower := getattr(module, "_follower", None):
            follower.agree()
