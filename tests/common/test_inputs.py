"""`Input`, devices and settings, apart from any model."""

import collections

import pytest
import torch

import torch_kiln
from torch_kiln import Device, DeviceType, Input, dtype
from torch_kiln._common.device import resolve_device, to_torch_device
from torch_kiln._common.settings import allows_tf32, cache_dir, engine_options, parse_settings

RANGE = dict(min_shape=(1, 3), opt_shape=(4, 3), max_shape=(8, 3))


def test_static_input():
    spec = Input([2, 3], dtype=torch.int32, tensor_domain=(5, 7))
    assert (spec.shape, spec.shape_mode) == ((2, 3), Input._ShapeMode.STATIC)
    assert spec.dtype is dtype.i32 and spec.dtype == torch.int32
    example = spec.example_tensor()
    assert example.dtype == torch.int32 and set(example.flatten().tolist()) <= {5, 6}


def test_dynamic_input():
    spec = Input(**RANGE)
    assert (spec.shape, spec.shape_mode) == (RANGE, Input._ShapeMode.DYNAMIC)
    assert spec.example_tensor("max_shape").shape == (8, 3)
    with pytest.raises(ValueError, match="opt_shape"):
        spec.example_tensor()


def test_profiles_give_their_union():
    wide = dict(min_shape=(16, 2), opt_shape=(32, 2), max_shape=(64, 2))
    assert Input(profiles=[RANGE, wide]).shape == {
        "min_shape": (1, 2),
        "opt_shape": (4, 3),
        "max_shape": (64, 3),
    }


def test_named_tuples_share_their_dynamic_axes():
    shape = collections.namedtuple("shape", "batch width")
    assert Input(**{key: shape(*n) for key, n in RANGE.items()}).shared_dims == {0: "batch"}


def test_input_from_a_tensor():
    spec = Input.from_tensor(torch.ones(2, 3, 4, 5).half().to(memory_format=torch.channels_last))
    assert (spec.shape, spec.dtype, spec.format) == ((2, 3, 4, 5), torch.half, torch.channels_last)


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({}, ValueError, "exactly one"),
        (dict(shape=(1,), **RANGE), ValueError, "exactly one"),
        (dict(min_shape=(1,)), ValueError, "opt_shape and max_shape"),
        (RANGE | dict(opt_shape=(9, 3)), ValueError, "axis 0 .* 1, 9, 8"),
        (RANGE | dict(opt_shape=(4,)), ValueError, "one rank"),
        (RANGE | dict(shared_dims={1: "n"}), ValueError, "axis 1"),
        (dict(shape=(-1, 3)), ValueError, "negative"),
        (dict(shape=(1.5,)), TypeError, "ints"),
        (dict(shape=(1,), dtype="half"), TypeError, "'half'"),
        (dict(shape=(1,), tensor_domain=(2, 2)), ValueError, "tensor_domain"),
    ],
)
def test_bad_input_spec(arguments, error, message):
    with pytest.raises(error, match=message):
        Input(**arguments)


@pytest.mark.parametrize(
    "spelling",
    [
        "cuda:1",
        "gpu:1",
        1,
        torch.device("cuda", 1),
        Device("cuda:1"),
        Device("gpu:1"),
        Device(gpu_id=1),
        Device(gpu_id=1, dla_core=0, allow_gpu_fallback=True),
        {"device_type": DeviceType.GPU, "gpu_id": 1, "dla_core": 0, "disable_tf32": False},
    ],
    ids=str,
)
def test_spellings_of_a_device(spelling):
    assert to_torch_device(spelling) == torch.device("cuda", 1)


def test_devices_that_are_refused():
    with pytest.raises(torch_kiln.Unsupported, match="DLA"):
        resolve_device(Device("dla:0"))
    with pytest.raises(torch_kiln.Unsupported, match="'meta'"):
        resolve_device("meta")
    with pytest.raises(torch_kiln.PlatformError, match="cuda:99"):
        resolve_device("cuda:99")
    with pytest.raises(KeyError, match="device_type"):
        resolve_device({"gpu_id": 0})


def test_without_a_gpu(monkeypatch, warnings):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert resolve_device(None) == resolve_device(None) == torch.device("cpu")
    assert len(warnings()) == 1
    with pytest.raises(torch_kiln.PlatformError, match="Install"):
        resolve_device("cuda")


def test_a_misspelt_setting_warns(warnings):
    parse_settings({"min_blok_size": 1, "workspace_size": 1 << 30, "calibrator": None})
    assert warnings() == [
        "The setting 'min_blok_size' is unknown and is ignored. Did you mean 'min_block_size'?"
    ]


@pytest.mark.parametrize(
    "settings, error",
    [
        ({"optimization_level": 6}, ValueError),
        ({"min_block_size": -1}, ValueError),
        ({"enable_autocast": True}, ValueError),
        ({"enabled_precisions": {"half"}}, TypeError),
        ({"engine_capability": torch_kiln.EngineCapability.SAFETY}, torch_kiln.Unsupported),
        ({"enable_cross_compile_for_windows": True}, torch_kiln.Unsupported),
    ],
)
def test_bad_setting(settings, error):
    with pytest.raises(error):
        parse_settings(settings)


@pytest.mark.parametrize(
    "settings, precision",
    [
        ({}, None),
        ({"enabled_precisions": torch.half}, "float16"),
        ({"enabled_precisions": [torch.float, dtype.bf16]}, "bfloat16"),
        ({"enabled_precisions": {torch.half}, "use_explicit_typing": True}, None),
        ({"enable_autocast": True, "autocast_low_precision_type": torch.half}, "float16"),
    ],
)
def test_precision_of_settings(settings, precision):
    assert engine_options(parse_settings(settings))["precision"] == precision


def test_tf32_follows_pytorch_unless_set(monkeypatch):
    monkeypatch.undo()
    assert allows_tf32(parse_settings({})) == (False, True, True)
    assert allows_tf32(parse_settings({"disable_tf32": True})) == (False, False, False)
    assert allows_tf32(parse_settings({"disable_tf32": False})) == (True, True, True)
    torch.set_float32_matmul_precision("high")
    try:
        assert allows_tf32(parse_settings({})) == (True, True, True)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_cache_folder(monkeypatch):
    monkeypatch.delenv("KILN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    assert cache_dir(parse_settings({})) == "/cache/kiln"
    assert cache_dir(parse_settings({"engine_cache_dir": "here"})) == "here"
    off = {"cache_built_engines": False, "reuse_cached_engines": False}
    assert cache_dir(parse_settings(off)) is None
