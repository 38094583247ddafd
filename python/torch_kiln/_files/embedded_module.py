"""Recovers the compiled module from an exported program or TorchScript that `save` wrote.

The file's own graph runs anywhere, but goes through the dispatcher and cannot be refitted. So an
extra file in the archive, the note, holds the module as a pickle. The pickle refers to the
archive's tensors instead of repeating them.
"""

from __future__ import annotations

import base64
import io
import pickle
import re
from typing import Any

import torch
from torch.export import ExportedProgram

from .._core import InputError
from .._pytorch import jit
from .._pytorch.internals import memory_of
from .._runtime.engine import content_of, tensor_of
from .._runtime.module import CompiledModule
from .._runtime.moving import move
from .._version import __version__
from .torchscript_writer import to_script

NOTE = "torch_kiln"


def _is_usable(note: str) -> bool:
    """A note begins with the versions of Kiln and of PyTorch that wrote it.

    Kiln reads its own older pickles, but the graphs in them are for one version of PyTorch.
    """
    kiln, _, pytorch = note.partition("\n")[0].partition(" ")
    return pytorch == str(torch.__version__) and _release(kiln) <= _release(__version__)


def _release(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)[:3]))


def _tensors(saved: ExportedProgram | torch.jit.ScriptModule) -> dict[Any, torch.Tensor]:
    if isinstance(saved, ExportedProgram):
        named: Any = {**saved.state_dict, **saved.constants}.items()
    else:
        named = jit.named_attributes(saved)
    return {
        (name, k): x
        for name, value in named
        for k, x in enumerate(value if isinstance(value, list) else [value])
        if isinstance(x, torch.Tensor)
    }


def _identity(x: torch.Tensor) -> Any:
    return memory_of(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def note_on(module: CompiledModule, saved: ExportedProgram | torch.jit.ScriptModule) -> str:
    names = {_identity(x): name for name, x in _tensors(saved).items()}
    checker = module._interface.checker

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if checker is not None and value is checker.program:
                return content_of(value)
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
            return names.get(_identity(value)) if is_dense else None

    file = io.BytesIO()
    Pickler(file).dump(module)
    return f"{__version__} {torch.__version__}\n" + base64.b64encode(file.getvalue()).decode()


def _restore(note: str, saved: Any, device: torch.device | None) -> CompiledModule:
    tensors = _tensors(saved)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> torch.Tensor:
            return tensor_of(key, torch.device("cpu")) if isinstance(key, bytes) else tensors[key]

        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError) as error:
                raise InputError(f"the saved module needs {module}.{name}: {error}") from None

    pickled = base64.b64decode(note.partition("\n")[2])
    module: CompiledModule = Unpickler(io.BytesIO(pickled)).load()
    if device not in (None, module._interface.device):
        move(module, device)  # type: ignore[arg-type]
    return module


class _SavedProgram(ExportedProgram):
    _kiln: tuple[str, torch.device | None, str]

    def module(self, *args: Any, **kwargs: Any) -> torch.fx.GraphModule:
        note, device, graph = self._kiln
        if graph != str(self.graph):
            return super().module(*args, **kwargs)
        if "_restored" not in vars(self):
            module = vars(self)["_restored"] = _restore(note, self, device)
            # The module has packed some weights anew. The program's stay the same as the module's.
            for name, weight in module.state_dict().items():
                if (old := self._state_dict.get(name)) is not None and old.device == weight.device:
                    self._state_dict[name] = weight
        return vars(self)["_restored"]  # type: ignore[no-any-return]

    @property
    def _kiln_module(self) -> torch.fx.GraphModule:
        """Lets `refit`, `verify`, `profile` and `save` take the program."""
        return self.module()


def restoring_program(
    program: ExportedProgram, note: str, device: torch.device | None
) -> ExportedProgram:
    """The program, whose `module()` is the compiled one for as long as its graph is unchanged."""
    if _is_usable(note):
        program.__class__ = _SavedProgram
        vars(program)["_kiln"] = note, device, str(program.graph)
    return program


def restoring_script(
    script: torch.jit.ScriptModule, note: str | bytes, device: torch.device | None
) -> torch.jit.ScriptModule:
    note = note.decode() if isinstance(note, bytes) else note
    return to_script(_restore(note, script, device)) if _is_usable(note) else script
