"""Moves a compiled module to another device, where its engines are built again."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import fx

from .engine import EngineModule
from .interface import Interface


@torch.inference_mode(False)
@torch.no_grad()
def move(module: fx.GraphModule, device: torch.device) -> None:
    """Moves a `CompiledModule`. If that fails, it stays as it was."""
    interface: Interface = vars(module)["_interface"]
    copies: dict[int, torch.Tensor] = {}

    def moved(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.device == interface.device:
            if id(value) not in copies:
                copies[id(value)] = value.detach().to(device)
            return copies[id(value)]
        return device if isinstance(value, torch.device) and _is(value, interface.device) else value

    children = dict(module.named_children())
    engines = {n: x.on(device, moved) for n, x in children.items() if isinstance(x, EngineModule)}
    checker = interface.checker and interface.checker.on(device, moved)
    owners = [each for each in module.modules() if not isinstance(each, EngineModule)]
    holders: list[Any] = [each for x in owners for each in (x._buffers, x._parameters)]
    tensors = [(holder, name, moved(x)) for holder in holders for name, x in holder.items()]

    for holder, name, tensor in tensors:
        holder[name] = tensor
    module._modules.update(engines)
    vars(module)["_interface"] = dataclasses.replace(
        interface,
        device=device,
        input_devices=list(map(moved, interface.input_devices)),
        checker=checker,
        settings=dataclasses.replace(interface.settings, device=device),
    )
    for owner in owners:
        if isinstance(owner, fx.GraphModule):
            for node in owner.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), moved)
            owner.recompile()


def _is(named: torch.device, device: torch.device) -> bool:
    return named.type == device.type and named.index in (None, device.index)
