"""The samples of PyTorch's OpInfo database, as functions of a flat list of tensors."""

import dataclasses
import functools
import random
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from frontend.cases import copy_to

DTYPES = ("float32", "float16", "bfloat16", "int64", "bool", "complex64")


@functools.cache
def entries():
    """The OpInfos, by name and variant."""
    # Importing the database freezes the flags of torch.backends.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if not op.name.startswith("jiterator")}


class _Chance(TorchDispatchMode):
    """Notices whether an op draws from a generator."""

    def __init__(self, device):
        super().__init__()
        self.homes = [torch, torch.cuda] if device == "cuda" else [torch]
        self.has_drawn = False

    def state(self):
        return torch.cat([home.get_rng_state() for home in self.homes])

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        before = self.state()
        result = op(*args, **(kwargs or {}))
        self.has_drawn |= not torch.equal(before, self.state())
        return result


@dataclasses.dataclass
class Sample:
    entry: str
    dtype: str
    text: str
    function: Callable
    tensors: list
    keywords: dict
    is_random: bool = False

    def copies(self):
        return [
            copy_to(x, x.device) if x.layout == torch.strided else x.clone() for x in self.tensors
        ]

    def eager(self):
        """The results, and then the inputs as the call left them."""
        inputs = self.copies()
        return tree_leaves(self.function(*inputs)) + inputs

    def in_double(self):
        def widened(x):
            wide = {torch.complex64: torch.complex128}.get(x.dtype, torch.float64)
            return x.to(wide) if x.is_floating_point() or x.is_complex() else x

        return dataclasses.replace(self, tensors=tree_map_only(torch.Tensor, widened, self.tensors))


def _sample_of(name, dtype, given):
    leaves, structure = tree_flatten((given.input, given.args, given.kwargs))
    places = [k for k, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        passed = dict(zip(places, tensors))
        first, args, kwargs = structure.unflatten([passed.get(*each) for each in enumerate(leaves)])
        return entries()[name].op(first, *args, **kwargs)

    shown = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in leaves]
    text = str(structure.unflatten(shown)).replace("torch.", "").replace("'", "")
    keywords = given.kwargs | ({"dim": given.args[0]} if name == "argsort" and given.args else {})
    return Sample(name, dtype, text, function, [leaves[k].detach() for k in places], keywords)


def samples(name, dtype, device, most=None, seed=0):
    """The samples that eager can run: all, or a seeded choice of `most`."""
    op = entries()[name]
    if not op.supports_dtype(getattr(torch, dtype), device):
        return []
    torch.manual_seed(seed)
    given = list(op.sample_inputs(device, getattr(torch, dtype), set_seed=False))
    if most is not None:
        random.Random(f"{seed} {name} {dtype}").shuffle(given)
    chosen = []
    for each in given:
        sample = _sample_of(name, dtype, each)
        try:
            with _Chance(device) as chance:
                sample.eager()
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
        sample.is_random = chance.has_drawn
        chosen.append(sample)
        if len(chosen) == most:
            break
    return chosen
