"""`kiln build`. It also takes the shapes and flags of Torch-TensorRT's `torchtrtc`."""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import torch_kiln

from . import _core
from ._compat.engine_bytes import embed_engine_in_new_module
from ._pytorch.internals import pytree
from ._runtime.compare import cloned, keeping_state
from ._runtime.engine import open_program
from ._runtime.module import CompiledModule, compiled_module_of, find_compiled_module

_DTYPES = {
    **dict.fromkeys(["float", "float32", "f32", "fp32"], torch.float32),
    **dict.fromkeys(["half", "float16", "f16", "fp16"], torch.float16),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["double", "float64", "f64", "fp64"], torch.float64),
    **dict.fromkeys(["char", "int8", "i8"], torch.int8),
    **dict.fromkeys(["byte", "uint8", "u8"], torch.uint8),
    **dict.fromkeys(["int", "int32", "i32"], torch.int32),
    **dict.fromkeys(["long", "int64", "i64"], torch.int64),
    **dict.fromkeys(["bool", "b"], torch.bool),
}
_FORMATS = {
    **dict.fromkeys(["linear", "nchw", "chw", "contiguous"], torch.contiguous_format),
    **dict.fromkeys(["nhwc", "hwc", "channels_last"], torch.channels_last),
}
_SHAPE = r"\((?:\d+(?:,\d+)*,?)?\)"
_SPEC = re.compile(rf"({_SHAPE}|\[{_SHAPE};{_SHAPE};{_SHAPE}\])(?:@(\w+))?(?:%(\w+))?")
# Wider than what 4-bit weights cost a few layers, and narrower than an unrelated result.
_QUANTIZED_TOLERANCE = 0.25
# What cannot change a Kiln engine, without and with a value.
_IGNORED_FLAGS = """--build-debuggable-engine --allow-shape-tensors --truncate
    --truncate-long-double --truncate-64bit""".split()
_IGNORED_OPTIONS = """--num-avg-timing-iters --workspace-size --dla-sram-size --dla-local-dram-size
    --dla-global-dram-size""".split()
# What steers compiling, by argparse's names. A model that is compiled already takes none of it.
_COMPILING = """shapes enable_precision quantize calibration_cache_file sparse_weights disable_tf32
    optimization_level atol rtol teo tem mbs""".split()


def _named(table: dict[str, Any], name: str) -> Any:
    if name.lower() not in table:
        raise ValueError(f"'{name}' is none of {', '.join(table)}")
    return table[name.lower()]


def _input(spec: str) -> torch_kiln.Input:
    match = _SPEC.fullmatch(re.sub(r"\s*([][(),;@%])\s*", r"\1", spec.strip()))
    if not match:
        raise ValueError(
            f"'{spec}' is no shape. Write '(1,3,224,224)' or '[(1,8);(4,8);(16,8)]', and then "
            "'@f16' or '%NHWC' if needed."
        )
    shapes = [tuple(map(int, re.findall(r"\d+", each))) for each in match[1].split(";")]
    keys = ["shape"] if len(shapes) == 1 else ["min_shape", "opt_shape", "max_shape"]
    fields: dict[str, Any] = dict(zip(keys, shapes, strict=True))
    if match[2]:
        fields["dtype"] = _named(_DTYPES, match[2])
    if match[3]:
        fields["format"] = _named(_FORMATS, match[3])
    return torch_kiln.Input(**fields)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "kiln build",
        description="Compiles an exported program or TorchScript. The output is an engine, unless "
        "its name ends in .ts, .jit or .pt (TorchScript) or in .pt2 or .ep (an exported program).",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", help="a file of torch.export.save or torch.jit.save, or an engine")
    add(
        "shapes",
        nargs="*",
        help="for each input, '(1,3,224,224)' or '[(min);(opt);(max)]', then maybe '@f16' and "
        "'%%NHWC'. TorchScript needs them. Without -o, the output comes first.",
    )
    add("-o", "--output")
    add("--target", action="append", default=[], help="also hold code for this GPU, as in sm_80")
    add("--no-weights", action="store_true", help="leave the weights to a later refit")
    add("-p", "--enable-precision", action="append", default=[], help="f16, bf16 or int8")
    add("--quantize", choices=["int8_weights", "fp8_weights", "int4_weights"])
    add("--calibration-cache-file", metavar="FILE", help="a calibrator's, for -p int8")
    add("--sparse-weights", action="store_true", help="use weights' 2:4 pattern of zeros")
    add("--disable-tf32", action="store_true", default=None)
    add("--optimization-level", type=int, choices=range(6))
    add("-d", "--device-type", "--device", help="cpu or cuda[:N]. The default is a GPU, if any")
    add("--gpu-id", type=int)
    add("--no-threshold-check", action="store_true", help="do not compare with the model")
    add("--atol", type=float, help="compare each element, not the relative L2 error")
    add("--rtol", type=float)
    add("--require-full-compilation", action="store_true", help="always so for an engine")
    add("--check-method-support", metavar="forward", choices=["forward"], help="as the last")
    add("--teo", "--torch-executed-op", action="append", metavar="OP")
    add("--tem", "--torch-executed-mod", action="append", metavar="CLASS")
    add("--mbs", "--min-block-size", type=int, metavar="N")
    add("--save-engine", action="store_true", help="write an engine, whatever the output's name")
    add("--embed-engine", action="store_true", help="wrap the given engine in TorchScript")
    add("--custom-torch-ops", action="append", default=[], metavar="LIBRARY")
    add("-v", "--verbose", dest="level", action="store_const", const=logging.DEBUG)
    add("--i", "--info", dest="level", action="store_const", const=logging.INFO)
    add("-w", "--warnings", dest="level", action="store_const", const=logging.WARNING)
    for name in [*_IGNORED_FLAGS, "--allow-gpu-fallback"]:
        add(name, action="store_true", help=argparse.SUPPRESS)
    others = "--dla-core --engine-capability --custom-converters".split()
    for name in _IGNORED_OPTIONS + others:
        add(name, help=argparse.SUPPRESS)
    return parser


def _device(options: argparse.Namespace) -> Any:
    wants_gpu = options.gpu_id is not None or torch.cuda.is_available()
    kind = (options.device_type or ("gpu" if wants_gpu else "cpu")).lower()
    if kind == "dla":
        return torch_kiln.Device(
            gpu_id=options.gpu_id or 0, dla_core=0, allow_gpu_fallback=options.allow_gpu_fallback
        )
    if options.dla_core is not None:
        raise ValueError("--dla-core is for a DLA, and Kiln builds for GPUs")
    if options.gpu_id is not None and kind not in ("gpu", "cuda", f"cuda:{options.gpu_id}"):
        raise ValueError(f"--gpu-id {options.gpu_id} contradicts --device {kind}")
    return f"cuda:{options.gpu_id or 0}" if kind in ("gpu", "cuda") else kind


def _output_format(options: argparse.Namespace) -> str:
    suffix = Path(options.output).suffix.lower()
    if options.embed_engine and (options.save_engine or suffix in (".kiln", ".pt2", ".ep")):
        raise ValueError("--embed-engine writes TorchScript, as in -o model.ts")
    if options.embed_engine or (not options.save_engine and suffix in (".ts", ".jit", ".pt")):
        return "torchscript"
    return "exported_program" if not options.save_engine and suffix in (".pt2", ".ep") else "kiln"


def _precisions(options: argparse.Namespace) -> set[torch.dtype]:
    precisions = {_named(_DTYPES, each) for each in options.enable_precision}
    if not precisions <= {torch.float32, torch.float16, torch.bfloat16, torch.int8}:
        raise ValueError(f"-p takes f32, f16, bf16 and int8, not {options.enable_precision}")
    if torch.int8 in precisions and options.quantize:
        raise ValueError("-p int8 and --quantize are two schemes. Choose one.")
    if options.calibration_cache_file and torch.int8 not in precisions:
        raise ValueError("--calibration-cache-file is for -p int8")
    return precisions


def _compile(model: Any, options: argparse.Namespace) -> CompiledModule:
    if not isinstance(model, torch.jit.ScriptModule | torch.export.ExportedProgram):
        raise ValueError(
            f"{options.model} is a package of AOTInductor's, which is compiled already"
        )
    if isinstance(model, torch.jit.ScriptModule) and not options.shapes:
        raise ValueError("TorchScript needs a shape for each input, as in '(1,3,224,224)'")
    is_whole = options.require_full_compilation or options.check_method_support
    cache = options.calibration_cache_file
    settings = {
        "enabled_precisions": _precisions(options),
        "quantize": options.quantize,
        "calibrator": cache and torch_kiln.ptq.CacheCalibrator(cache),
        "sparse_weights": options.sparse_weights,
        "disable_tf32": options.disable_tf32,
        "optimization_level": options.optimization_level,
        "require_full_compilation": bool(is_whole) or _output_format(options) == "kiln",
        "torch_executed_ops": options.teo,
        "torch_executed_modules": options.tem,
        **({} if options.mbs is None else {"min_block_size": options.mbs}),
    }
    inputs = list(map(_input, options.shapes))
    result = torch_kiln.compile(model, inputs=inputs, device=_device(options), **settings)
    if result is model or not compiled_module_of(result).engines():
        raise ValueError("no part of the model could be compiled")
    compiled = compiled_module_of(result)
    _check_inputs(compiled, inputs, options.shapes)
    _check_quantized(compiled, options)
    if not options.no_threshold_check:
        _check(compiled, model, options)
    return compiled


def _check_inputs(
    compiled: CompiledModule, inputs: Sequence[torch_kiln.Input], specs: Sequence[str]
) -> None:
    """An exported program keeps its own dtypes, and a model may hold for only part of a range."""
    interface = compiled._interface
    engine = interface.checker or compiled.engines()[0]
    ports = _core.Signature(open_program(engine.program).graph).inputs
    positions = interface.checked if interface.checker else range(len(inputs))
    for k, port in zip(positions, ports if inputs else (), strict=False):
        named, dtype = re.search(r"@\s*(\w+)", specs[k]), interface.examples[k].dtype
        least, _, most = inputs[k]._bounds()
        bounds = zip(port.min, least, most, port.max, strict=False)
        if (named and _named(_DTYPES, named[1]) != dtype) or any(
            low > first or last > high for low, first, last, high in bounds
        ):
            raise ValueError(
                f"'{specs[k]}' is asked for, but the model takes only {port.dtype} "
                f"{port.accepted_shape()} as '{port.name}'"
            )


def _check_quantized(compiled: CompiledModule, options: argparse.Namespace) -> None:
    if compiled._interface.codings:
        return
    if options.quantize:
        raise ValueError(f"the model has no layer that --quantize={options.quantize} applies to")
    if options.calibration_cache_file:
        raise ValueError(f"the model cannot be quantized with {options.calibration_cache_file}")
    graphs = (open_program(each.program).graph.text(origins=False) for each in compiled.engines())
    if torch.int8 in _precisions(options) and not any(" i8[" in text for text in graphs):
        raise ValueError(
            "-p int8 needs --calibration-cache-file, or a model that is quantized already. "
            "--quantize=int8_weights needs neither."
        )


@torch.no_grad()
def _check(compiled: CompiledModule, model: Any, options: argparse.Namespace) -> None:
    """On the exported example, or else on random floats, and zeros, which are valid indices."""
    interface = compiled._interface
    is_script = isinstance(model, torch.jit.ScriptModule)
    if is_script or options.shapes or not model.example_inputs:
        held = model.state_dict() if is_script else model.state_dict
        device = next((x.device for x in held.values()), torch.device("cpu"))
        made: list[Any] = [x.make(device) if x.dtype else x.sizes[0] for x in interface.examples]
        floats = [torch.rand_like(x) if _is_float(x) else x for x in made]
        args, kwargs = interface.signature.arrange(floats)
    else:
        args, kwargs = model.example_inputs
    advice = "\n  --no-threshold-check saves it all the same."
    if options.atol is None and options.rtol is None:
        tolerance = _QUANTIZED_TOLERANCE if interface.codings else None
        if not (result := torch_kiln.verify(compiled, model, args, kwargs, tolerance=tolerance)):
            raise ValueError(f"the engine differs from the model. {result}{advice}")
        return
    results = []
    for each in compiled, model if is_script else model.module():
        with keeping_state(each):
            results.append(pytree.tree_leaves(cloned(each(*cloned(args), **cloned(kwargs)))))
    atol, rtol = options.atol, options.rtol
    limits: Any = {"atol": 1e-8 if atol is None else atol, "rtol": 1e-5 if rtol is None else rtol}
    try:
        torch.testing.assert_close(*results, **limits, equal_nan=True, check_device=False)
    except AssertionError as error:
        raise ValueError(f"the engine differs from the model. {error}{advice}") from None


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _refuse_to_replace_inputs(options: argparse.Namespace) -> None:
    read = options.model, options.calibration_cache_file, *options.custom_torch_ops
    for path in filter(os.path.isfile, filter(None, read)):
        if os.path.exists(options.output) and os.path.samefile(path, options.output):
            raise ValueError(
                f"-o {options.output} would replace '{path}', which this command reads"
            )


def _refuse_to_compile_again(options: argparse.Namespace) -> None:
    defaults = _parser().parse_args([options.model])
    if given := [name for name in _COMPILING if getattr(options, name) != getattr(defaults, name)]:
        flags = (name if name == "shapes" else "--" + name.replace("_", "-") for name in given)
        raise ValueError(
            f"{options.model} is compiled already, so it takes no {', '.join(flags)}. "
            "Build from the original model."
        )


def _build(options: argparse.Namespace) -> None:
    if options.custom_converters:
        raise ValueError("--custom-converters is for TensorRT alone")
    if (options.engine_capability or "standard").lower() != "standard":
        raise ValueError("Kiln builds standard engines only")
    _refuse_to_replace_inputs(options)
    for library in options.custom_torch_ops:
        torch.ops.load_library(library)
    output_format = _output_format(options)
    if output_format != "kiln" and (options.target or options.no_weights):
        raise ValueError("--target and --no-weights are for an engine, as in -o model.kiln")

    if options.embed_engine:
        _refuse_to_compile_again(options)
        engine = Path(options.model).read_bytes()
        compiled: Any = embed_engine_in_new_module(engine, device=_device(options))
    else:
        model = torch_kiln.load(options.model, device=_device(options))
        if (compiled := find_compiled_module(model)) is None:
            compiled = _compile(model, options)
        else:
            _refuse_to_compile_again(options)
    extras: Any = {"targets": options.target, "weights": not options.no_weights}
    torch_kiln.save(compiled, options.output, output_format=output_format, **extras)


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if not options.output:
        if not options.shapes or options.shapes[0].startswith(("(", "[")):
            parser.error("an output is needed, as in -o model.kiln")
        options.output = options.shapes.pop(0)
    if options.level:
        torch_kiln.logging.set_level(options.level)
    try:
        _build(options)
    except (RuntimeError, ValueError, OSError, AssertionError) as error:
        if options.level == logging.DEBUG:
            raise
        print(f"kiln: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
