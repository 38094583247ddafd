"""Torch-TensorRT's calls that give an engine as bytes or embed one. The bytes are a .kiln file."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _core
from .._common.settings import CompilationSettings, parse_settings
from .._files.kiln_file import input_names, read_engine, write_engine
from .._files.save_load import load, require_weights, save
from .._files.torchscript_writer import to_script
from .._pickles import stable_pickle
from .._runtime.module import CompiledModule, compiled_module_of
from ..logging import _logger


def _as_bytes(module: Any, output_names: Sequence[str] | None = None) -> bytes:
    file = io.BytesIO()
    write_engine(compiled_module_of(module), file.write, output_names=output_names)
    return file.getvalue()


class _Method(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.module, self.name)(*args, **kwargs)


def convert_method_to_trt_engine(
    module: torch.nn.Module,
    method_name: str = "forward",
    inputs: Sequence[Any] | None = None,
    **settings: Any,
) -> bytes:
    """Compiles a method as one engine, and returns the bytes of its .kiln file.

    `torch_kiln.load`, `TorchTensorRTModule` and libkiln read them. TensorRT does not.

    Args:
        module: The model.
        method_name: The method to compile. For TorchScript it must be "forward".
        inputs: As for `compile`.
        settings: The other arguments of `compile`.

    Raises:
        Unsupported: The method cannot be one engine.
    """
    from .._compile import compile

    if method_name != "forward":
        if isinstance(module, torch.jit.ScriptModule):
            raise _core.Unsupported("of TorchScript, only the method 'forward' can be compiled")
        module = _Method(module, method_name).train(module.training)
    settings["require_full_compilation"] = True
    return _as_bytes(compile(module, inputs=inputs, **settings))


def convert_exported_program_to_serialized_trt_engine(
    exported_program: ExportedProgram,
    inputs: Sequence[Any] | None = None,
    *,
    output_binding_names: Sequence[str] | None = None,
    **settings: Any,
) -> bytes:
    """Compiles an exported program as one engine, and returns the bytes of its .kiln file.

    Args:
        exported_program: The result of `torch.export.export`.
        inputs: As for `dynamo.compile`.
        output_binding_names: A distinct name for each output of the engine.
        settings: The other arguments of `dynamo.compile`.

    Raises:
        Unsupported: The program cannot be one engine.
    """
    from .._compile import compile_exported

    settings["require_full_compilation"] = True
    compiled = compile_exported(exported_program, inputs, **settings)
    return _as_bytes(compiled, output_binding_names)


def _order(given: Sequence[str] | None, own: Sequence[str], role: str) -> list[int]:
    """The order of the ports. The engine's own names reorder them, and others are only labels."""
    if given and len(given) != len(own):
        raise ValueError(f"{len(given)} {role} names came, but the engine has {', '.join(own)}")
    return [own.index(name) for name in (given if given and set(given) == set(own) else own)]


def _embedded(
    serialized_engine: bytes,
    input_binding_names: Sequence[str] | None,
    output_binding_names: Sequence[str] | None,
    settings: CompilationSettings,
) -> CompiledModule:
    file = _core.File.from_bytes(bytes(serialized_engine))
    inputs = _order(input_binding_names, input_names(file), "input")
    outputs = _order(output_binding_names, file.manifest().outputs, "output")
    return read_engine(file, settings, (inputs, outputs))


def embed_engine_in_new_module(
    serialized_engine: bytes,
    input_binding_names: Sequence[str] | None = None,
    output_binding_names: Sequence[str] | None = None,
    device: Any = None,
) -> torch.jit.ScriptModule:
    """Wraps an engine in TorchScript, which takes inputs by position and gives a tensor or a tuple.

    Args:
        serialized_engine: The bytes of a .kiln file.
        input_binding_names: The engine's own input names, in the order in which the module is to
            take them. If they are not the engine's names, its own order is used.
        output_binding_names: The same, for the outputs.
        device: Where to load it. The default is the current GPU.

    Raises:
        InputError: The bytes are no engine, or it was saved without weights.
        ValueError: The number of names is wrong.
    """
    settings = parse_settings({"device": device})
    module = _embedded(serialized_engine, input_binding_names, output_binding_names, settings)
    require_weights(module, "torchscript")
    return to_script(module)


@stable_pickle
class TorchTensorRTModule(torch.nn.Module):
    """A module that runs an engine. It takes inputs by position, and gives a tensor or a tuple.

    Args:
        serialized_engine: The bytes of a .kiln file.
        input_binding_names: The engine's own input names, in the order in which the module is to
            take them. If they are not the engine's names, its own order is used.
        output_binding_names: The same, for the outputs.
        name: A label, kept as the attribute `name`.
        settings: Those that `torch_kiln.load` takes, such as the device.

    Raises:
        InputError: The bytes are no engine.
        ValueError: The number of names is wrong.
    """

    def __init__(
        self,
        serialized_engine: bytes,
        input_binding_names: Sequence[str] | None = None,
        output_binding_names: Sequence[str] | None = None,
        *,
        name: str = "",
        settings: CompilationSettings | None = None,
    ) -> None:
        super().__init__()
        self.name, self._is_profiled = name, False
        self._kiln_module = _embedded(
            serialized_engine,
            input_binding_names,
            output_binding_names,
            settings or CompilationSettings(),
        )

    def forward(self, *inputs: Any) -> Any:
        """Runs the engine. Raises `InputError` for inputs that it was not built for."""
        if self._is_profiled:
            from .._tools.profile import profile

            _logger.warning("%s", profile(self._kiln_module, inputs))
        return self._kiln_module(*inputs)

    def enable_profiling(self, *_: Any, **__: Any) -> None:
        """Makes every call log the time of each step, as a warning. Arguments are ignored."""
        self._is_profiled = True

    def disable_profiling(self) -> None:
        """Undoes `enable_profiling`."""
        self._is_profiled = False

    def get_layer_info(self) -> str:
        """Returns JSON whose "Layers" has a line of text for each step of the engine."""
        lines = self._kiln_module.engines()[0].engine.describe().splitlines()[:-1]
        return json.dumps({"Layers": [line.split(maxsplit=1)[1] for line in lines]})


def cross_compile_for_windows(
    module: torch.nn.Module,
    file_path: str | os.PathLike[str],
    inputs: Sequence[Any] | None = None,
    **settings: Any,
) -> None:
    """Calls `compile` and then `save`. Kiln's files are the same for every operating system.

    Args:
        module: The model.
        file_path: Where to save it. A name that ends in .kiln gives a file that runs without
            PyTorch.
        inputs: As for `compile`.
        settings: The other arguments of `compile`.
    """
    from .._compile import compile

    settings.pop("enable_cross_compile_for_windows", None)
    save(compile(module, inputs=inputs, **settings), file_path)


load_cross_compiled_exported_program = load
