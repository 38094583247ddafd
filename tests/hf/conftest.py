import functools

import pytest
import torch

from hf.models import accelerated, tiny


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@functools.cache
def _llamas(device):
    model = tiny("llama", device)
    return model, accelerated(model)


@pytest.fixture
def llamas(device):
    """A plain model and an accelerated one. Tests share them, and so their engines."""
    return _llamas(device)
