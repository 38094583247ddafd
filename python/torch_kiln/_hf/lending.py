"""Parameters that notice being used, so that their only copy may lie in an engine.

An engine packs most large weights, in forms that have no strided view of the weight's shape. A
parameter that is lent gives up its own memory, and takes it back from the packed form as soon as
anything looks at more than its metadata. That also tells of writes through `.data`, which PyTorch
does not record.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Parameter
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

_WATCH = "_kiln_watch"
_FIELDS = "device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta layout nbytes ndim shape"
_METHODS = "__len__ dim element_size is_floating_point nelement numel requires_grad_ size"
_tensor: Any = torch.Tensor
_METADATA = {
    *(getattr(_tensor, name).__get__ for name in _FIELDS.split()),
    *(getattr(_tensor, name) for name in _METHODS.split()),
    *(_tensor.requires_grad.__get__, _tensor.requires_grad.__set__, torch.is_floating_point),
}
_changing = threading.RLock()


@dataclasses.dataclass(eq=False)
class Watch:
    """Stays with a parameter for as long as nothing can have changed it unrecorded."""

    # While it is lent: its elements, in row-major order, and the strides that it had.
    packed: torch.Tensor | None = None
    strides: tuple[int, ...] = ()


class Watched(Parameter):
    """Turns back into a plain parameter when it is used."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return Parameter(*args, **kwargs)  # Loaders make the next value with `type(old)(new)`.

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            for each in pytree.tree_leaves((args, kwargs)):
                if type(each) is Watched:
                    # Looking up the embeddings of a prompt is no reason to load the engines again.
                    (take_back if func is torch.nn.functional.embedding else release)(each)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        return release(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return release(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(release(self))


def watch_of(tensor: torch.Tensor) -> Watch | None:
    return vars(tensor).get(_WATCH)


def watch(tensor: torch.Tensor) -> None:
    with _changing:
        if type(tensor) is Parameter:
            vars(tensor)[_WATCH] = Watch()
            tensor.__class__ = Watched


def lend(tensor: torch.Tensor, packed: torch.Tensor) -> None:
    """Frees the memory of a watched parameter, unless something else refers to that."""
    with _unseen(tensor):
        state = watch_of(tensor)
        if state is None or state.packed is not None or not tensor.is_floating_point():
            return
        storage = tensor.untyped_storage()
        # The parameter and `storage` count. Autograd may hold the parameter for a backward pass.
        if torch._C._storage_Use_Count(storage._cdata) > 2 or _tensor._use_count(tensor) > 1:
            return
        state.packed, state.strides = packed, tensor.stride()
        tensor.data = tensor.new_full((), torch.nan).expand(tensor.shape)


def take_back(tensor: torch.Tensor) -> None:
    """Gives a lent parameter its own memory again. It stays watched."""
    state = watch_of(tensor)
    if state is None or state.packed is None:
        return
    with _unseen(tensor):
        if state.packed is not None:
            own = tensor.new_empty_strided(tensor.shape, state.strides)
            tensor.data = own.copy_(state.packed.reshape(tensor.shape))
            state.packed = None


def release(tensor: Any) -> Any:
    """Makes a watched parameter a plain one again."""
    with _changing:
        if type(tensor) is Watched:
            take_back(tensor)
            tensor.__class__ = Parameter  # type: ignore[assignment]
            del vars(tensor)[_WATCH]
    return tensor


@contextlib.contextmanager
def _unseen(tensor: torch.Tensor) -> Iterator[None]:
    """Hides the work on `tensor` from any tracer under way."""
    with _changing, torch._C.DisableTorchFunction(), _disable_current_modes():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            yield
