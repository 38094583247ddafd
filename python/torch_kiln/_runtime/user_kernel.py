"""One launch of a user's GPU kernel, as an op that can become a step of an engine."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
import struct
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from .. import _core
from .._graph.nodes import describe_tensor
from .._pickles import stable_pickle
from .._pytorch.internals import memory_of, schema_of
from .cache import Cache
from .engine import build_engine

_ALIGNMENT = 16
_NUMBER = -1
_TYPICAL = 1 << 16
# The result of a launch has one dtype. This kernel fetches a tensor of another out of it.
_FETCH = """extern "C" __global__ void fetch(const char* from, long long bytes, char* to) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < bytes) to[i] = from[i];
}"""


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Kernel:
    """A GPU kernel of your own. It is compiled when it is first needed.

    Args:
        source: CUDA C++ or PTX.
        name: The name of its `extern "C"` entry point.

    Raises:
        ValueError: The source does not hold that name.
    """

    source: str
    name: str

    def __post_init__(self) -> None:
        if not (self.name.isascii() and self.name.isidentifier() and self.name in self.source):
            raise ValueError(f"the source defines no kernel named {self.name!r}")

    def launch(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        *,
        writes: Sequence[Tensor],
        shared_bytes: int = 0,
    ) -> None:
        """Runs the kernel on the current stream.

        In the body of an op given to `inline_op`, or in a converter, it becomes a step of the
        engine instead.

        Args:
            grid: The number of blocks: one to three sizes.
            block: The threads of a block: one to three sizes.
            arguments: Tensors, which are passed as pointers; ints, for integer parameters of any
                width; and floats, for `float` parameters.
            writes: The tensors among the arguments that the kernel writes to. It may write to no
                other.
            shared_bytes: The dynamic shared memory of a block.

        Raises:
            ValueError: `writes` is empty, or has a tensor that is no argument.
            TypeError: An argument has another type.
        """
        pointed = [x for x in arguments if isinstance(x, Tensor)]
        memories = {memory_of(x): x for x in pointed}
        written = {memory_of(x): x for x in writes}
        if not written or not written.keys() <= memories.keys():
            raise ValueError("`writes` must name one or more of the tensors among the arguments")
        is_blank = all(map(_is_blank, writes))
        flat = {key: _whole_memory(x) for key, x in memories.items()}
        operands = [key for key in flat if key not in written]
        if get_proxy_mode() is None:
            flat = {key: x.view(torch.uint8) for key, x in flat.items()}
        dtype = flat[memory_of(writes[0])].dtype
        starts, length = _pack([flat[key] for key in written], dtype)
        tensors = [flat[key] for key in operands]
        if not is_blank:
            tensors.append(_initial([flat[key] for key in written], starts, length, dtype))
        places = {key: (position, 0) for position, key in enumerate(operands)}
        places |= {key: (len(tensors), n) for key, n in zip(written, starts, strict=True)}

        numbers = [*_three(grid), *_three(block), shared_bytes]
        for x in arguments:
            if isinstance(x, Tensor):
                position, start = places[memory_of(x)]
                numbers += position, start + x.storage_offset() * x.element_size()
            else:
                numbers += _NUMBER, _as_word(x)
        device = writes[0].device
        result = torch.ops.kiln.launch(
            self._code(), tensors, not is_blank, numbers, length, dtype, device
        )
        for key, start in zip(written, starts, strict=True):
            target = flat[key]
            if target.dtype == dtype:
                target.copy_(result.narrow(0, start // dtype.itemsize, target.numel()))
                continue
            size = target.numel() * target.element_size()
            numbers = [(size + 255) // 256, 1, 1, 256, 1, 1, 0, 0, start, _NUMBER, size, 1, 0]
            code = Kernel(_FETCH, "fetch")._code()
            target.copy_(
                torch.ops.kiln.launch(
                    code, [result], False, numbers, target.numel(), target.dtype, device
                )
            )

    def _code(self) -> str:
        """The kernel's name on a line, and then its source with the entry renamed."""
        if re.search(r"^\.version ", self.source, re.MULTILINE):
            return self.name + "\n" + re.sub(rf"\b{self.name}\b", "kernel", self.source)
        return f"{self.name}\n#define {self.name} kernel\n#line 1\n{self.source}"


def _whole_memory(tensor: Tensor) -> Tensor:
    """A flat view of the whole storage, all of which a kernel can reach from its pointer."""
    return tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)


def _is_blank(tensor: Tensor) -> bool:
    """Whether the trace shows that nothing has been written to it yet."""
    mode = get_proxy_mode()
    slot: Any = mode and get_proxy_slot(tensor, mode.tracer, None)
    if not slot or "empty" not in str(slot.proxy.node.target):
        return False
    return not any(torch.is_tensor(user.meta.get("val")) for user in slot.proxy.node.users)


def _pack(tensors: Collection[Tensor], dtype: torch.dtype) -> tuple[list[Any], Any]:
    """The byte at which each tensor starts in one buffer, and that buffer's length in `dtype`."""
    starts, end = [], 0
    for x in tensors:
        starts.append((end + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)
        end = starts[-1] + x.numel() * x.element_size()
    return starts, (end + dtype.itemsize - 1) // dtype.itemsize


def _initial(tensors: Sequence[Tensor], starts: Sequence[Any], length: Any, dtype: Any) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    buffer = tensors[0].new_zeros(length)
    for x, start in zip(tensors, starts, strict=True):
        if x.dtype != dtype:
            raise _core.Unsupported("a kernel that updates tensors must update only one dtype")
        buffer.narrow(0, start // dtype.itemsize, x.numel()).copy_(x)
    return buffer


def _three(sizes: Any) -> list[Any]:
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if not 1 <= len(listed) <= 3:
        raise ValueError(f"a grid or a block has 1 to 3 sizes, not {sizes}")
    return listed + [1] * (3 - len(listed))


def _as_word(number: Any) -> Any:
    if isinstance(number, float | torch.SymFloat):
        value = float(number)
        value = math.copysign(math.inf, value) if abs(value) > torch.finfo().max else value
        return struct.unpack("<I", struct.pack("<f", value))[0]
    if not isinstance(number, int | torch.SymInt):
        raise TypeError(f"a kernel takes tensors, ints and floats, not {number!r}")
    return number + 0


def _launch_alone(
    code: str,
    tensors: list[Tensor],
    starts_from_last: bool,
    numbers: list[int],
    length: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    # The shared memory and the kinds of the parameters are part of the engine. The rest may vary.
    fixed = tuple(n if k == 6 or (k > 6 and k % 2) else None for k, n in enumerate(numbers))
    dtypes = (*(x.dtype for x in tensors), dtype)
    engine = _engine_of(code, dtypes, starts_from_last, fixed, device)
    varying = (n for n, known in zip(numbers, fixed, strict=True) if known is None)
    result: Tensor = engine(*tensors, length, *varying)[0]
    return result


@functools.lru_cache(maxsize=64)
def _engine_of(
    code: str,
    dtypes: tuple[torch.dtype, ...],
    starts_from_last: bool,
    fixed: tuple[int | None, ...],
    device: torch.device,
) -> _core.Engine:
    """Builds an engine of one step, for a launch in eager. The last dtype is the result's."""
    lowering, count = _core.Lowering(tf32_matmul=False, tf32_conv=False), itertools.count()

    def symbol(least: int | None) -> _core.Size:
        made = _core.Size.symbol(f"n{next(count)}", least, None, _TYPICAL)
        lowering.trace_at(made, _TYPICAL)
        return made

    metas = [describe_tensor(torch.empty(_TYPICAL, dtype=each, device="meta")) for each in dtypes]
    lengths = [symbol(0) for _ in dtypes]
    if starts_from_last:
        lengths[-2] = lengths[-1]
    tensors = [lowering.input("x", m, [n]) for m, n in zip(metas[:-1], lengths, strict=False)]
    length = lowering.size_input("length", lengths[-1])
    numbers = [lowering.size_input("n", symbol(None)) if n is None else n for n in fixed]
    given = code, tensors, starts_from_last, numbers, length
    names = [each.name for each in schema_of(torch.ops.kiln.launch.default).arguments[: len(given)]]
    lowering.output(lowering.call("kiln.launch", names, given, (), metas[-1:]), False)
    engine = build_engine(lowering.finish(), device, {"optimization_level": 0}, Cache.of())
    engine.load([])
    return engine


def _launch_fake(*given: Any) -> Tensor:
    length, dtype, device = given[-3:]
    return torch.empty(length, dtype=dtype, device=device)


_library = torch.library.Library("kiln", "FRAGMENT")
_library.define(
    "launch(str code, Tensor[] tensors, bool starts_from_last, SymInt[] numbers, SymInt length, "
    "ScalarType dtype, Device device) -> Tensor"
)
_library.impl("launch", _launch_alone, "CompositeExplicitAutograd")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("kiln::launch", _launch_fake, lib=_library)
