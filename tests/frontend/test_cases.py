"""Each case compiles fully and matches eager, by the rules in cases/registry.py."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torch_kiln
import torchscript
from comparing import NoArithmetic, assert_same

from .cases import CASES, copy_to


def spanning(tensors):
    sizes = list(zip(*(x.shape for x in tensors)))
    low, high, first = tuple(map(min, sizes)), tuple(map(max, sizes)), tensors[0]
    if low == high:
        return first
    return torch_kiln.Input(min_shape=low, opt_shape=first.shape, max_shape=high, dtype=first.dtype)


def compile_case(case, frontend, device):
    model = case.model.to(device)
    args, kwargs = copy_to((case.args, case.kwargs), device)
    settings = dict(require_full_compilation=True, disable_tf32=True, device=device)
    if frontend == "export":
        program = torch.export.export(model, args, kwargs, dynamic_shapes=case.dynamic_shapes)
        return torch_kiln.dynamo.compile(program, list(args), kwarg_inputs=kwargs, **settings)
    if frontend == "trace":
        module = torchscript.trace(model, args, strict=False)
    else:
        module = torchscript.script(model)
    calls = copy_to([case.args, *case.more_args], device)
    return torch_kiln.ts.compile(module, inputs=list(map(spanning, zip(*calls))), **settings)


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_case(name, device):
    build, _, frontend = CASES[name]
    case, compiled = build(), compile_case(build(), frontend, device)
    eager = case.model.to(device)
    for args in [case.args, *case.more_args]:
        theirs, ours = (copy_to((args, case.kwargs), device) for _ in range(2))
        expected = eager(*theirs[0], **theirs[1])
        with NoArithmetic():
            actual = compiled(*ours[0], **ours[1])
        assert_same(actual, expected)
        assert_same(ours, theirs)
        for output in filter(torch.is_tensor, tree_leaves(actual)):
            with contextlib.suppress(RuntimeError):  # An expanded output cannot be written.
                output.fill_(1)
