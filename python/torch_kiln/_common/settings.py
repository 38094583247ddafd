"""The one set of settings that every frontend takes, and its older spellings."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

import torch

from .._core import Unsupported, default_cache_dir
from .._pickles import stable_pickle
from ..logging import _logger
from ..ptq import CacheCalibrator, DataLoaderCalibrator
from .enums import EngineCapability, dtype

# Settings that cannot change what a Kiln engine computes, or that describe what it always does.
_HINTS = frozenset(
    """
    allow_shape_tensors assume_dynamic_shape_support attn_bias_is_causal cpu_memory_budget
    decompose_attention disabled_constant_fold_exclusions dla_global_dram_size dla_local_dram_size
    dla_sram_size dynamic_shapes_kernel_specialization_strategy dynamically_allocate_resources
    enable_experimental_decompositions enable_resource_partitioning hardware_compatible
    immutable_weights l2_limit_for_tiling lazy_engine_init make_refittable max_aux_streams
    max_batch_size num_avg_timing_iters num_min_timing_iters refit refit_identical_engine_weights
    runtime_cache_path strict_types tiling_optimization_level timing_cache_path
    truncate_double truncate_long_and_double use_complex_decomposition use_fast_partitioner
    use_fp32_acc use_python_runtime version_compatible workspace_size
    """.split()
)
_SCHEMES = ("fp8", "int8", "int8_weights", "fp8_weights", "int4_weights")
_METHODS = ("max", "percentile", "entropy")
_Class = TypeVar("_Class", bound=type)


def _taking_other_keywords(kind: _Class) -> _Class:
    """Lets a dataclass take keywords beside its fields. The known ones become attributes."""
    initialize = kind.__init__  # type: ignore[misc]
    fields = {field.name for field in dataclasses.fields(kind)}

    @functools.wraps(initialize)
    def with_others(self: Any, *args: Any, **given: Any) -> None:
        _check_names(given, fields)
        initialize(self, *args, **{name: x for name, x in given.items() if name in fields})
        vars(self).update({name: x for name, x in given.items() if name in _HINTS})

    kind.__init__ = with_others  # type: ignore[misc]
    return kind


@stable_pickle
@_taking_other_keywords
@dataclasses.dataclass
class CompilationSettings:
    """How to compile. Every entry point takes these fields as keywords.

    `torch.compile` takes them as `options`. Those functions and this class also accept
    Torch-TensorRT's other settings, which have no effect. An unknown keyword gives a warning.

    Attributes:
        device: Where engines run: "cuda:1", 1, a `torch.device`, a `Device` or "cpu". The default
            is the current GPU, or else the CPU.
        enabled_precisions: With `torch.half` or `torch.bfloat16` in this set, float32 matmuls,
            convolutions and attention use 16 bits where that is safe.
        use_explicit_typing: Keeps the model's own dtypes, whatever `enabled_precisions` holds.
        enable_autocast: Another way to allow 16 bits, with `autocast_low_precision_type`.
        autocast_low_precision_type: `torch.half` or `torch.bfloat16`.
        autocast_excluded_nodes: Regular expressions for the names of nodes or modules to keep in
            float32.
        autocast_excluded_ops: Ops to keep in float32, as objects or names.
        autocast_max_output_threshold: Ops whose values exceed this on the calibration data stay in
            float32.
        autocast_max_depth_of_reduction: Ops that sum more terms than this stay in float32.
        autocast_calibration_dataloader: Batches of inputs on which to look for large values.
        disable_tf32: True forbids TF32 and False allows it. None follows PyTorch's flags.
        optimization_level: 0 to 5, by default 3. Higher levels time more kernels, and 0 times none.
        min_block_size: If some ops run in PyTorch, so do runs of fewer supported ops than this.
        torch_executed_ops: Ops to leave in PyTorch, as objects or names.
        torch_executed_modules: Modules to leave in PyTorch, by qualified class name.
        fallback_data_dependent_ops: Leaves ops such as `nonzero`, whose shapes depend on data, in
            PyTorch.
        require_full_compilation: Raises `Unsupported` unless the graph becomes one engine.
        pass_through_build_failures: Under `torch.compile` and `hf.accelerate`, raises the error of
            a failed build instead of running in PyTorch.
        cache_built_engines: Stores compiled kernels and tuning results.
        reuse_cached_engines: Uses those that are stored.
        engine_cache_dir: Where they are stored. The default is `$KILN_CACHE_DIR`, or else
            `~/.cache/kiln`.
        engine_cache_size: The most bytes that the cache may hold.
        custom_engine_cache: A `BaseEngineCache` to use instead of that folder.
        strict: Has `torch.export` trace with Dynamo.
        use_distributed_mode_trace: Under `torch.compile`, traces through AOTAutograd, as is done
            anyway for inputs that are DTensors.
        offload_module_to_cpu: Moves the model's own weights to the CPU as the engines copy them.
        enable_weight_streaming: Lets weights stay in host memory; see `runtime.weight_streaming`.
        strip_engine_weights: Leaves the weights out of .kiln files and engine bytes.
        freeze_weights: Promises that the weights do not change, which makes calls faster under
            `torch.compile`, the mutable module and `hf.accelerate`. See `refresh_weights`.
        dryrun: Prints how the graph would be partitioned, and builds no engine. A path that does
            not exist yet also gets the text.
        debug: Logs the captured graph.
        output_format: Has `compile` return an "exported_program" or "torchscript" instead of a
            "graph_module".
        quantize: "int8" or "fp8" for weights and activations, which needs calibration.
            "int8_weights", "fp8_weights" or "int4_weights" for weights alone.
        calibration: Batches of inputs, from which the ranges of activations are found.
        calibration_method: Where a range ends: "max", "percentile" or "entropy". The default is
            "percentile" for int8, and "max" for fp8.
        calibrator: One of the calibrators in `torch_kiln.ptq`, instead of `calibration` and
            `calibration_method`.
        quantize_exclude: Names of modules or weights to leave unquantized. `*` matches any text.
        quantize_error_budget: The relative L2 error that each output may have on the calibration
            data. The most sensitive layers stay unquantized until it is met.
        quantize_smoothing: For int8, the strength of SmoothQuant, from 0 to 1.
        quantize_group_size: For 4-bit weights, how many share one scale: a power of two from 32 to
            1024.
        sparse_weights: Uses sparse tensor cores for the weights that already have the 2:4 pattern
            of zeros.

    Raises:
        ValueError: A value is invalid, or two settings contradict each other.
    """

    device: Any = None
    enabled_precisions: Any = None
    use_explicit_typing: bool = False
    enable_autocast: bool = False
    autocast_low_precision_type: torch.dtype | dtype | None = None
    autocast_excluded_nodes: Collection[str] | None = None
    autocast_excluded_ops: Collection[Any] | None = None
    autocast_max_output_threshold: float = 512
    autocast_max_depth_of_reduction: int | None = None
    autocast_calibration_dataloader: Iterable[Any] | None = None
    disable_tf32: bool | None = None
    optimization_level: int | None = None

    min_block_size: int = 5
    torch_executed_ops: Collection[Any] | None = None
    torch_executed_modules: Collection[str] | None = None
    fallback_data_dependent_ops: bool = False
    require_full_compilation: bool = False
    pass_through_build_failures: bool = False

    cache_built_engines: bool = True
    reuse_cached_engines: bool = True
    engine_cache_dir: str | os.PathLike[str] | None = None
    engine_cache_size: int = 5 << 30
    custom_engine_cache: Any = None

    strict: bool = False
    use_distributed_mode_trace: bool = False
    offload_module_to_cpu: bool = False
    enable_weight_streaming: bool = False
    strip_engine_weights: bool = False
    freeze_weights: bool = False
    dryrun: bool | str | os.PathLike[str] = False
    debug: bool = False
    output_format: str | None = None

    quantize: str | None = None
    calibration: Iterable[Any] | None = None
    calibration_method: str | None = None
    calibrator: Any = None
    quantize_exclude: Collection[str] | None = None
    quantize_error_budget: float | None = None
    quantize_smoothing: float = 0.5
    quantize_group_size: int = 64
    sparse_weights: bool = False

    # Further arguments of `_core.Engine`, for Kiln's own tests and benchmarks.
    _engine_options: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.enabled_precisions = {
            dtype._from(each) for each in _as_collection(self.enabled_precisions)
        }
        self.torch_executed_ops = _as_collection(self.torch_executed_ops)
        self.torch_executed_modules = _as_collection(self.torch_executed_modules)
        self.autocast_excluded_ops = _as_collection(self.autocast_excluded_ops)
        self.autocast_excluded_nodes = _as_collection(self.autocast_excluded_nodes)
        for pattern in self.autocast_excluded_nodes:
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise ValueError(
                    f"autocast_excluded_nodes has {pattern!r}, which is no pattern: {error}"
                ) from None
        if self.optimization_level not in (None, *range(6)):
            raise ValueError(f"optimization_level must be 0 to 5, not {self.optimization_level!r}")
        if not isinstance(self.min_block_size, int) or self.min_block_size < 0:
            raise ValueError(f"min_block_size must be a count of ops, not {self.min_block_size!r}")
        if self.enable_autocast and self.autocast_low_precision_type not in _SIXTEEN_BITS:
            raise ValueError(
                "enable_autocast needs autocast_low_precision_type=torch.half or torch.bfloat16, "
                f"not {self.autocast_low_precision_type!r}"
            )
        if self.output_format not in (None, *_FORMATS):
            raise ValueError(f"output_format must be one of {_FORMATS}, not {self.output_format!r}")
        if self.require_full_compilation and self.fallback_data_dependent_ops:
            raise ValueError("require_full_compilation excludes fallback_data_dependent_ops")
        if not isinstance(self.engine_cache_size, int) or self.engine_cache_size < 0:
            raise ValueError(f"engine_cache_size is in bytes, not {self.engine_cache_size!r}")
        self._check_quantization()

    def _check_quantization(self) -> None:
        self.quantize_exclude = _as_collection(self.quantize_exclude)
        is_ours = isinstance(self.calibrator, DataLoaderCalibrator | CacheCalibrator)
        if self.calibrator and not (
            is_ours and (self.quantize or dtype.i8 in self.enabled_precisions)
        ):
            _logger.warning(
                "The calibrator is not used. It has to be one of torch_kiln.ptq, and "
                "enabled_precisions has to hold torch.int8."
            )
            self.calibrator = None
        self.quantize = self.quantize or ("int8" if self.calibrator else None)
        for name, choices in ("quantize", _SCHEMES), ("calibration_method", _METHODS):
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if not all(isinstance(name, str) for name in self.quantize_exclude):
            raise ValueError(f"quantize_exclude takes names, not {self.quantize_exclude!r}")
        if self.quantize_group_size not in (32, 64, 128, 256, 512, 1024):
            raise ValueError(
                "quantize_group_size must be a power of two from 32 to 1024, "
                f"not {self.quantize_group_size!r}"
            )
        strength = self.quantize_smoothing
        if not (isinstance(strength, Real) and 0 <= strength <= 1):
            raise ValueError(f"quantize_smoothing must be 0 to 1, not {strength!r}")
        if self.calibration is not None and self.quantize is None:
            raise ValueError(f"calibration is for a scheme: set quantize to one of {_SCHEMES}")
        if (budget := self.quantize_error_budget) is not None:
            if not (isinstance(budget, Real) and budget >= 0):
                raise ValueError(f"quantize_error_budget is a relative error, not {budget!r}")
            if self.calibration is None and not isinstance(self.calibrator, DataLoaderCalibrator):
                raise ValueError("quantize_error_budget needs quantize= and calibration=batches")

    def without_calibration(self) -> CompilationSettings:
        """Returns a copy without the calibration data, the calibrator and the error budget."""
        return dataclasses.replace(
            self, calibration=None, calibrator=None, quantize_error_budget=None
        )

    def without_custom_cache(self) -> CompilationSettings:
        """Returns a copy without the custom cache, which may not survive pickling."""
        return dataclasses.replace(self, custom_engine_cache=None)


_FORMATS = ("graph_module", "fx", "exported_program", "ep", "torchscript", "ts")
_SIXTEEN_BITS = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


def parse_settings(given: Mapping[str, Any]) -> CompilationSettings:
    """Settings from keywords, without those that have no effect."""
    return CompilationSettings(**{name: x for name, x in given.items() if name not in _HINTS})


def _check_names(given: Mapping[str, Any], fields: set[str]) -> None:
    known = fields | _HINTS
    for name, value in given.items():
        if name in ("engine_capability", "capability"):
            if value not in (None, EngineCapability.STANDARD):
                raise Unsupported(
                    f"Kiln builds standard engines only, so {name}={value} is refused"
                )
        elif name == "enable_cross_compile_for_windows":
            if value:
                raise Unsupported(f"{name} is refused: saved modules are the same for every system")
        elif name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            suggestion = f" Did you mean '{nearest[0]}'?" if nearest else ""
            _logger.warning("The setting '%s' is unknown and is ignored.%s", name, suggestion)


def engine_options(settings: CompilationSettings) -> dict[str, Any]:
    """The arguments of `_core.Engine` that do not depend on the machine."""
    if settings.enable_autocast:
        allowed = {settings.autocast_low_precision_type}
    else:
        allowed = set() if settings.use_explicit_typing else settings.enabled_precisions
    level = settings.optimization_level
    return {
        "optimization_level": 3 if level is None else level,
        "precision": next((name for each, name in _SIXTEEN_BITS.items() if each in allowed), None),
        **({"streams_weights": True} if settings.enable_weight_streaming else {}),
        **settings._engine_options,
    }


def cache_dir(settings: CompilationSettings) -> str | None:
    """Where compiled kernels and tuning results are kept, if anywhere."""
    if not (settings.cache_built_engines or settings.reuse_cached_engines):
        return None
    chosen = settings.engine_cache_dir
    return os.fspath(chosen) if chosen else default_cache_dir()


def allows_tf32(settings: CompilationSettings) -> tuple[bool, bool, bool]:
    """Whether float32 matmuls, convolutions and recurrent layers may round operands to TF32."""
    if settings.disable_tf32 is not None:
        return (not settings.disable_tf32,) * 3
    # Reading `allow_tf32` raises once a program has used the newer `fp32_precision`.
    cudnn: Any = torch.backends.cudnn
    flags = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    matmul, conv, rnn = (each.fp32_precision == "tf32" for each in flags)
    return matmul, conv, rnn


def _as_collection(value: Any) -> list[Any]:
    if value is None:
        return []
    # An operator packet is iterable, over the names of its overloads.
    is_one = isinstance(value, str) or callable(value) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)
