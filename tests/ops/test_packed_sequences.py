"""Recurrent layers on packed sequences, whose lengths are data."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import torch_kiln
from comparing import Function
from whole_modules import check_whole


def call(steps, *lengths):
    return torch.randn(len(lengths), steps, 3), torch.tensor(lengths)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True),
    "projected": lambda: nn.LSTM(3, 5, proj_size=2, bidirectional=True, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_outputs_and_last_states(kind, device):
    def encode(x, lengths, layer):
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        outputs, state = layer(packed)
        return outputs.data, rnn.pad_packed_sequence(outputs, padding_value=-2.0), state

    calls = call(5, 2, 5, 3), call(7, 4, 1, 2, 6), call(1, 1), call(3, 1, 1)
    check_whole(Function(encode, layer=LAYERS[kind]()), *calls, device=device)


def with_a_first_state(x, lengths, layer):
    packed = rnn.pack_padded_sequence(x.transpose(0, 1), lengths.cpu())
    outputs, state = layer(packed, (x[None, :, 0].contiguous(), x[None, :, 1].contiguous()))
    return rnn.pad_packed_sequence(outputs, batch_first=True, total_length=x.size(1))[0], state


def test_sorted_lengths_a_first_state_and_a_total_length(device):
    model = Function(with_a_first_state, layer=nn.LSTM(3, 3))
    check_whole(model, call(5, 4, 2, 2), call(2, 2, 1), call(6, 1), device=device)


@pytest.mark.parametrize("lengths", [(2, 3), (3, 0), (5, 1)])
def test_invalid_lengths_are_refused(lengths, device):
    model = Function(with_a_first_state, layer=nn.LSTM(3, 3))
    fast = check_whole(model, call(4, 3, 2), device=device)
    with pytest.raises(torch_kiln.InputError):
        fast(*(x.to(device) for x in call(4, *lengths)))
