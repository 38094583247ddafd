"""Compiles a plain module as one engine, for the range of some calls, and compares with eager."""

import torch

import torch_kiln
from comparing import Function, NoArithmetic, assert_same


def range_of(tensors):
    """An `Input` for the shapes of the tensors, or the first of them if all have one shape."""
    sizes = list(zip(*(x.shape for x in tensors)))
    low, high, first = tuple(map(min, sizes)), tuple(map(max, sizes)), tensors[0]
    if low == high:
        return first
    return torch_kiln.Input(min_shape=low, opt_shape=first.shape, max_shape=high, dtype=first.dtype)


@torch.no_grad()
def check_whole(model, *calls, device, eager_on=None):
    """`model` may be a function. Each call is a tensor or a tuple of them."""
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    home = eager_on or device
    inputs = [range_of([x.to(home) for x in each]) for each in zip(*calls)]
    fast = torch_kiln.compile(
        model.eval().to(home), inputs=inputs, device=device, require_full_compilation=True
    )
    for call in calls:
        ours = [x.to(device, copy=True) for x in call]
        with NoArithmetic():
            actual = fast(*ours)
        expected = model(*(x.to(home, copy=True) for x in call))
        assert_same(*(_on_cpu(each) for each in (actual, expected)))
    return fast


def _on_cpu(result):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
