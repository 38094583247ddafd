"""New weights, and weights that do not fit on the GPU."""

import copy
import io
import pickle
import threading

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import InputError

from .models import ROWS, Tally, classifier, compile_tally, deep, saved


@pytest.mark.parametrize("output_format", ["kiln", "exported_program", "torchscript"])
def test_a_loaded_module_is_refitted_from_safetensors(output_format, device, tmp_path):
    model, other, x = (
        classifier().to(device),
        classifier().to(device),
        torch.randn(4, 8, device=device),
    )
    content = saved(
        torch_kiln.compile(model, inputs=[ROWS], device=device), output_format=output_format
    )
    loaded = torch_kiln.load(io.BytesIO(content), device=device)
    loaded = loaded.module() if output_format == "exported_program" else loaded
    safetensors.torch.save_file(copy.deepcopy(other).double().state_dict(), path := tmp_path / "w")
    torch_kiln.refit(loaded, path)
    assert_same(loaded(x), other(x))
    assert_same(torch_kiln.dynamo.refit_module_weights(loaded, model.state_dict())(x), model(x))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="safetensors"):
        torch_kiln.refit(loaded, path)
    assert_same(loaded(x), other(x))


def test_an_engine_without_weights_gets_them_in_parts(device):
    model = Tally().to(device)
    eager, x = copy.deepcopy(model), torch.randn(4, 8, device=device)
    content = saved(compile_tally(model, device, strip_engine_weights=True))
    assert model.first.weight.cpu().numpy().tobytes() not in content
    loaded = torch_kiln.load(io.BytesIO(content), device=device)
    for part in ("first", "second"):
        with pytest.raises(InputError, match="no weights yet"):
            loaded(x, gain=x[0], flip=True)
        torch_kiln.refit(loaded, getattr(eager, part).state_dict(prefix=f"{part}."))
    with pytest.raises(InputError, match="no weights yet.*'total'"):
        loaded(x, gain=x[0], flip=True)
    torch_kiln.refit(loaded, {"total": eager.total})
    assert_same(loaded(x, gain=x[0], flip=True), eager(x, gain=x[0], flip=True))


def test_a_refit_with_an_index_out_of_range_changes_nothing(device):
    class Permuted(nn.Linear):
        def forward(self, x):
            return x @ self.weight[self.order].T

    model, x = Permuted(8, 4, device=device), torch.randn(4, 8, device=device)
    model.register_buffer("order", torch.tensor([3, 0, 2], device=device))
    compiled = torch_kiln.compile(model, inputs=[x], device=device)
    with pytest.raises(InputError, match="out of range"):
        torch_kiln.refit(compiled, {"weight": -model.weight, "order": torch.tensor([0, 1, 4])})
    assert_same(compiled(x), model(x))


def test_a_refit_that_runs_out_of_memory_changes_no_engine(device, monkeypatch):
    model, x = classifier().to(device), torch.randn(4, 8, device=device)
    settings = {"torch_executed_ops": {"aten.relu"}, "min_block_size": 1, "device": device}
    compiled = torch_kiln.compile(model, inputs=[x], **settings)

    class Full:
        weight_shapes = compiled.engines()[1].engine.weight_shapes

        def load(self, *_, **__):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(compiled.engines()[1], "engine", Full())
    with pytest.raises(torch.OutOfMemoryError):
        torch_kiln.refit(compiled, classifier().state_dict())
    assert_same(compiled(x), model(x))


def test_calls_during_a_refit_see_the_old_weights_or_the_new(device):
    models, x = [deep(32, 4).to(device) for _ in range(2)], torch.randn(4, 32, device=device)
    compiled = torch_kiln.compile(models[0], inputs=[x], device=device)
    expected, results, is_done = [model(x) for model in models], [], threading.Event()

    def call():
        while not is_done.is_set():
            results.append(compiled(x))

    threads = [threading.Thread(target=call) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for k in range(1, 30):
            torch_kiln.refit(compiled, models[k % 2].state_dict())
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    errors = (torch.stack(results)[:, None] - torch.stack(expected)).abs().amax((2, 3))
    assert errors.amin(1).max() < 1e-4


def test_a_mutable_module_follows_a_lora_swap(device):
    import peft

    config = lambda: peft.LoraConfig(r=2, target_modules=["0", "3"], init_lora_weights=False)
    model = peft.get_peft_model(classifier(), config(), "first").to(device).eval()
    mutable = torch_kiln.MutableTorchTensorRTModule(model, device=device)
    x, results = torch.randn(4, 8, device=device), []

    def agrees():
        results.append(mutable(x))
        assert_same(results[-1], model(x))
        assert len(results) == 1 or not torch.allclose(*results[-2:])
        return mutable.gm

    built = agrees()
    other = peft.get_peft_model(classifier(), config())
    peft.set_peft_model_state_dict(mutable, peft.get_peft_model_state_dict(other), "first")
    assert agrees() is built
    mutable.add_adapter("second", config())
    model.eval()
    mutable(x)
    model.set_adapter("second")
    agrees()
    with model.disable_adapter():
        agrees()


@pytest.mark.parametrize("segments", [{}, {"torch_executed_ops": {"aten.tanh"}}], ids=str)
def test_weights_are_streamed_under_any_budget(segments, device):
    model, x = deep(64, 8), torch.randn(4, 64)
    settings = {"enable_weight_streaming": True, "min_block_size": 1, "device": device, **segments}
    compiled = torch_kiln.compile(model, inputs=[x], **settings)
    assert all(w.is_cpu for engine in compiled.engines() for w in engine.weights())
    with torch_kiln.runtime.weight_streaming(compiled) as streaming:
        total = streaming.total_device_budget
        assert total > 8 * 64 * 64 * 4
        assert streaming.device_budget == streaming.get_automatic_weight_streaming_budget() == total
        for budget in (0, total // 2, 2 * total, 1000):
            streaming.device_budget = budget
            assert streaming.device_budget == min(budget, total)
            for _ in range(3):
                assert_same(compiled(x.to(device)).cpu(), model(x))
        torch_kiln.refit(compiled, (model := deep(64, 8)).state_dict())
        for each in compiled, pickle.loads(pickle.dumps(compiled)):
            assert_same(each(x.to(device)).cpu(), model(x))
        with pytest.raises(RuntimeError, match="-1"):
            streaming.device_budget = -1
    assert streaming.device_budget == total
    assert_same(compiled(x.to(device)).cpu(), model(x))


def test_streaming_has_to_be_enabled(device):
    model = Function(lambda x, linear: linear(x), linear=nn.Linear(8, 8))
    compiled = torch_kiln.compile(model, inputs=[ROWS], device=device)
    with pytest.raises(RuntimeError, match="enable_weight_streaming"):
        torch_kiln.runtime.weight_streaming(compiled).device_budget = 0
