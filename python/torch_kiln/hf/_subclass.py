"""Gives a module a subclass of its class, whose methods go to engines.

Transformers looks its decoding methods up on the class, so attributes of the instance would not do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._pytorch.internals import active_fake_mode, is_jit_tracing, pytree
from ._engines import Declined, Engines, wait_for_tracing
from ._method_dispatch import Method


class Accelerated:
    """A mixin that comes before the module's own class."""

    _kiln_class: type
    # The engines, and the id of the module that they are for. A shallow copy has another.
    _kiln: tuple[Engines, int] | None = None

    def _kiln_engines(self) -> Engines | None:
        """None if this call is to run in PyTorch."""
        if self._kiln is None or self._kiln[1] != id(self) or self._kiln[0].is_bypassed:
            return None
        return self._kiln[0]

    def _apply(self: Any, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        kinds = {(x.dtype, x.device) for x in (*self.parameters(), *self.buffers())}
        probes = [torch.empty((2,) * 4, dtype=dtype, device=device) for dtype, device in kinds]
        pairs = [(x, x.data_ptr(), fn(x)) for x in probes]
        # sentence-transformers calls `to` before each batch, which would visit every layer.
        if all(new is old and new.data_ptr() == address for old, address, new in pairs):
            if getattr(fn, "__name__", "") == "convert":
                return self
        if self._kiln and any(new.device != old.device for old, _, new in pairs):
            self._kiln[0].drop()
        return self._kiln_class._apply(self, fn, recurse)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        """Copies and pickles are of the plain model, without engines."""
        state = {name: x for name, x in self.__getstate__().items() if name != "_kiln"}
        return object.__new__, (self._kiln_class,), state


def install(
    module: Any, engines: Engines, methods: tuple[str, ...], mixin: type = Accelerated
) -> None:
    own: Any = getattr(module, "_kiln_class", type(module))
    module.__class__ = _subclass(own, methods, mixin)
    module._kiln = engines, id(module)


@functools.cache
def _subclass(own: Any, methods: tuple[str, ...], mixin: type) -> type:
    """Makes the subclass, under the name of `own`, which both libraries save and look up."""
    is_dynamic = hasattr(own, "base_model_prefix")  # Only transformers' models take text.
    members: dict[str, Any] = {
        name: _on_engines(Method(getattr(own, name), is_dynamic)) for name in methods
    }
    for name in filter(functools.partial(hasattr, own), ("__call__", "generate")):
        members[name] = _after_tracing(own, name)
    members |= {name: getattr(own, name) for name in ("__module__", "__qualname__", "__doc__")}
    if hasattr(own, "config_class"):
        members["config_class"] = own.config_class
    return type(own)(own.__name__, (mixin, own), members | {"_kiln_class": own})  # type: ignore[no-any-return]


def _after_tracing(own: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(own, name))
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            wait_for_tracing()
        return getattr(own, name)(self, *args, **kwargs)  # A tracer patches `__call__`.

    return call


def _on_engines(method: Method) -> Callable[..., Any]:
    @functools.wraps(method.function)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        for value in kwargs.values():
            if hasattr(type(value), "kiln_forward"):  # The cache of a running `generate`.
                return value.kiln_forward(**kwargs)
        engines = None if _is_being_traced() else self._kiln_engines()
        if engines is None:
            return method.function(self, *args, **kwargs)
        reason = None
        if not _needs_gradients(self, args, kwargs):
            try:
                return method.call(engines, self, args, kwargs)
            except Declined as declined:
                reason = Declined(str(declined))  # Without the frames that it came from.
        with engines.bypassed(reason):
            return method.function(self, *args, **kwargs)

    return call


def _is_being_traced() -> bool:
    """Whether this thread is tracing. `is_compiling` is also true while another thread is."""
    if torch.compiler.is_dynamo_compiling() or is_jit_tracing():
        return True
    return active_fake_mode() is not None or get_proxy_mode() is not None


def _needs_gradients(module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
    if not torch.is_grad_enabled():
        return False
    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    return any(x.requires_grad for each in (given, module.parameters()) for x in each)
