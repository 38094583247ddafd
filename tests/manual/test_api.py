"""The public names are documented, and those that a release has shown keep working."""

import importlib

import pytest

import torch_kiln
from scripts import api_page

# What the README, the manual and the examples of 0.1.0 show, by module.
NAMES_OF_0_1_0 = {
    "torch_kiln": """
        Device Error Input InputError InternalError MutableTorchTensorRTModule PlatformError
        TorchTensorRTModule Unsupported __version__ _core.text.optimize _core.text.plan
        alias_torch_tensorrt cmake_prefix_path compile convert_method_to_trt_engine
        cross_compile_for_windows distributed dtype dynamo hf kernels load logging
        memory_format.chw4 profile ptq refit refresh_weights runtime save ts verify
    """,
    "torch_kiln.dynamo": "Debugger compile refit_module_weights",
    "torch_kiln.dynamo.conversion": "ConverterPriority.HIGH dynamo_tensorrt_converter plugins",
    "torch_kiln.dynamo.lowering._decompositions": "register_torch_trt_decomposition",
    "torch_kiln.dynamo.lowering.passes._aten_lowering_pass": """
        _aten_lowering_pass _remove_lowering_pass
    """,
    "torch_kiln.dynamo.utils": "cosine_similarity",
    "torch_kiln.hf": "accelerate",
    "torch_kiln.kernels": """
        Custom Elementwise InputDecl Kernel.launch KernelSpec.include_paths Numel OutputDecl SameAs
        ScalarInput cuda_kernel_op inline_op ptx_op
    """,
    "torch_kiln.logging": "debug errors graphs info internal_errors set_level warnings",
    "torch_kiln.ptq": "CacheCalibrator CalibrationAlgo DataLoaderCalibrator",
    "torch_kiln.runtime": """
        enable_cudagraphs enable_output_allocator enable_pre_allocated_outputs optimization_profile
        set_cudagraphs_mode set_multi_device_safe_mode weight_streaming
    """,
    "torch_kiln.serving": "init_ray",
    "torch_kiln.ts": "compile embed_engine_in_new_module",
}
SETTINGS_OF_0_1_0 = """
    autocast_calibration_dataloader autocast_excluded_nodes autocast_excluded_ops
    autocast_low_precision_type autocast_max_depth_of_reduction autocast_max_output_threshold
    cache_built_engines calibration calibration_method calibrator custom_engine_cache debug device
    disable_tf32 dryrun enable_autocast enable_weight_streaming enabled_precisions engine_cache_dir
    engine_cache_size fallback_data_dependent_ops min_block_size offload_module_to_cpu
    optimization_level output_format pass_through_build_failures quantize quantize_error_budget
    quantize_exclude quantize_group_size quantize_smoothing require_full_compilation
    reuse_cached_engines sparse_weights strict strip_engine_weights torch_executed_modules
    torch_executed_ops use_explicit_typing
"""


def test_the_api_page_is_current():
    is_current = api_page.PAGE.read_text(encoding="utf-8") == api_page.page()
    assert is_current, "run: python scripts/api_page.py"


@pytest.mark.parametrize("module", NAMES_OF_0_1_0)
def test_the_names_of_the_first_release_exist(module):
    for path in NAMES_OF_0_1_0[module].split():
        value = importlib.import_module(module)
        for part in path.split("."):
            value = getattr(value, part)


def test_the_settings_of_the_first_release_exist():
    assert vars(torch_kiln.CompilationSettings()).keys() >= set(SETTINGS_OF_0_1_0.split())


def test_the_version_is_the_packages():
    pyproject = (api_page.PAGE.parents[1] / "pyproject.toml").read_text()
    assert f'\nversion = "{torch_kiln.__version__}"' in pyproject
