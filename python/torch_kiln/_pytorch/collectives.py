"""Runs an engine's collectives through `torch.distributed`. The C++ bindings call this file."""

import torch
import torch.distributed as dist

from .._core import InputError


def _group(name: str) -> dist.ProcessGroup:
    try:
        return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise InputError(
            f"the engine's collectives use the process group '{name}', which does not exist. "
            "Set torch.distributed up as it was when the engine was compiled"
        ) from error


def on_host(
    name: str, kind: str, reduction: str, dtype: str, given: memoryview, result: memoryview
) -> None:
    group, op = _group(name), getattr(dist.ReduceOp, reduction.upper())
    x, y = (torch.frombuffer(data, dtype=getattr(torch, dtype)) for data in (given, result))
    if kind == "all_gather":
        dist.all_gather_into_tensor(y, x, group)
    elif kind == "reduce_scatter":
        dist.reduce_scatter_tensor(y, x, op, group)
    else:
        dist.all_reduce(y.copy_(x), op, group)


def communicator(name: str) -> int:
    """The address of the group's NCCL communicator for the current GPU."""
    group = _group(name)
    if "nccl" not in dist.get_backend_config(group):
        raise InputError(f"collectives on a GPU need NCCL, which the process group '{name}' lacks")
    backend = group._get_backend(torch.device("cuda"))
    # PyTorch makes it at the first collective. All ranks come here for the same step.
    if not backend._comm_ptr():  # type: ignore[attr-defined]
        dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    return int(backend._comm_ptr())  # type: ignore[attr-defined]
