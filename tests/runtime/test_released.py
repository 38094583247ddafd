"""What a release has stored opens in every later one, and gives the answers that it gave then."""

import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import torch_kiln

RELEASES = Path(__file__).with_name("released")
FILES = sorted(x for x in RELEASES.glob("*/*") if x.name != "answers.safetensors")


def opened(path, device):
    if path.name == "mutable.pkl":
        return torch_kiln.MutableTorchTensorRTModule.load(path).to(device)
    if path.suffix == ".pkl":
        return pickle.loads(path.read_bytes()).to(device)
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False).to(device)
    loaded = torch_kiln.load(path, device=device)
    return loaded.module() if path.suffix == ".ep" else loaded


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("path", FILES, ids=lambda x: f"{x.parent.name}/{x.name}")
@torch.no_grad()
def test_a_released_file_gives_its_answer(path, device):
    answers = load_file(path.with_name("answers.safetensors"))
    result = opened(path, device)(answers["x"].to(device))
    torch.testing.assert_close(result.cpu(), answers[path.name], rtol=1e-3, atol=1e-3)


def test_a_quantized_file_of_the_first_release_can_be_refitted(device):
    module = torch_kiln.load(RELEASES / "0.1.0" / "int4.kiln", device=device)
    x = load_file(RELEASES / "0.1.0" / "answers.safetensors", device=device)["x"]
    before, coding = module(x), module._interface.codings[0]
    torch_kiln.refit(module, {coding.weight: torch.randn(coding.shape)})
    assert not torch.allclose(module(x), before)
