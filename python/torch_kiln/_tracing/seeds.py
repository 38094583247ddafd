"""Handles models that seed a random generator, which a trace would forget.

Such a model draws the same numbers in every call. So they are drawn during the trace, and become
constants.
"""

from __future__ import annotations

import contextlib
import random
import secrets
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._common.source_files import line_of
from .._graph.nodes import has_effect
from .._pytorch.guards import TracingMode
from .._pytorch.internals import pytree, untraced
from .untraceable import Untraceable
from .value_numbering import Trace

# The draws that read no tensor's values. Those of the second kind fill their first operand.
_MAKERS = frozenset("normal rand rand_like randint randint_like randn randn_like randperm".split())
_FILLERS = frozenset(
    "bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ random_ uniform_".split()
)


class SeededDraws(TracingMode):
    """Turns seeded draws into constants.

    It gives each known generator a marker seed, so that any other seed must be the model's.
    """

    def __init__(self, generators: Iterable[torch.Generator]) -> None:
        self._defaults = [torch.default_generator, *torch.cuda.default_generators]
        self._generators = [*self._defaults, *generators]
        self._mark = secrets.randbits(62)
        self.count = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        states = [each.get_state() for each in self._generators]
        python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        legacy = numpy and numpy.get_state()
        try:
            for each in self._generators:
                each.manual_seed(self._mark)
            with self:
                yield
        finally:
            for each, state in zip(self._generators, states, strict=True):
                each.set_state(state)
            random.setstate(python)
            if numpy:
                numpy.set_state(legacy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        own = kwargs.get("generator")
        seeded = [x for x in ([own] if own else self._defaults) if x.initial_seed() != self._mark]
        if get_proxy_mode() is None or not (seeded or own):
            return func(*args, **kwargs)
        if not seeded:
            raise Untraceable(
                f"the model draws from a generator of its own at {line_of(sys._getframe())}, which "
                "a trace cannot follow. Use PyTorch's default generator, or torch.compile."
            )
        name = getattr(func, "__name__", "")
        if name in _MAKERS | _FILLERS and (device := _device_of_draw(name, args, kwargs)):
            if any(each.device.type == device.type for each in seeded):
                return self._draw(func, name, args, kwargs)
        graph = Trace().graph
        last = next(iter(reversed(graph.nodes)))
        result = func(*args, **kwargs)
        while (last := last.next).op != "root":
            device = getattr(last.meta.get("val"), "device", None)
            if has_effect(last) and device and any(x.device.type == device.type for x in seeded):
                raise Untraceable(
                    f"the model sets a seed, and then draws random numbers with {name} at "
                    f"{line_of(sys._getframe())}. An engine repeats only draws of a fixed shape "
                    "that read no tensor, such as those of torch.randn."
                )
        return result

    def _draw(self, func: Any, name: str, args: Any, kwargs: Any) -> torch.Tensor:
        def real(like: torch.Tensor) -> torch.Tensor:
            layout = [list(map(int, each)) for each in (like.shape, like.stride())]
            return torch.empty_strided(*layout, dtype=like.dtype, device=like.device)

        self.count += 1
        with untraced():
            given = pytree.tree_map_only(torch.Tensor, real, (args, kwargs))
            numbers = func(*given[0], **given[1])
        return args[0].copy_(numbers) if name in _FILLERS else numbers.clone()  # type: ignore[no-any-return]


def _device_of_draw(name: str, args: Any, kwargs: Any) -> torch.device | None:
    """The device of a draw, or None if the draw depends on a tensor's values or a dynamic size."""
    leaves = pytree.tree_leaves((args, kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    numbers = [x for x in leaves if isinstance(x, torch.SymInt | torch.SymFloat)]
    takes_tensor = name in _FILLERS or name.endswith("_like")
    if len(tensors) != takes_tensor or free_symbols([*tensors, *numbers]):
        return None
    usual = tensors[0].device if tensors else torch.get_default_device()
    return torch.device(kwargs.get("device") or usual)


def python_generators() -> Any:
    """The state of `random` and `numpy.random`, which changes with each draw."""
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and [str(x) for x in numpy.get_state()]
