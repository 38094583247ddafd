"""TorchScript's branches and loops on values that only a call knows."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import batched_nms

import torch_kiln
import torchscript
from comparing import NoArithmetic, assert_same
from small_models import batches
from torchscript import reloaded


def as_script(function):
    class Wrapper(nn.Module):
        def forward(self, x):
            return function(x)

    return reloaded(torchscript.script(Wrapper()))


def early_return(x):
    if x.sum() > 0:
        return x * 2
    y = x - 1
    if y.amax() < -1.5:
        y = y.exp()
    return y + 1


def numbers_by_branch(x):
    count, gain, flag = 1, 0.5, False
    if x.mean() > 0:
        count, gain, flag = 3, float(x.amax()), True
    y = x[:, :count] * gain
    return y + 1 if flag else y


def sizes_by_branch(x):
    kept = x[x > 0.5]
    if kept.numel() == 0:
        return torch.empty(0, device=x.device)
    return kept[kept < kept.amax()] / kept.amax()


def write_in_a_branch(x):
    y = x * 1
    parts = {"a": y + 1}
    if x.sum() > 0:
        y[0] += 5
        x.mul_(2)
        parts["a"] = parts["a"] * 3
    return y + parts["a"] + x


def until_small(x):
    steps = 0
    while x.abs().amax() > 0.1:
        x = x / 2
        steps += 1
    return x + steps


def over_rows(x):
    total = x[0] * 1
    for row in range(1, x.size(0)):
        total *= 0.5
        total += x[row]
    return total


def collecting_until(x):
    state = x[0]
    states = [state]
    for row in x:
        state = (state + row).tanh()
        states.append(state)
        if state.sum() > 1:
            break
    return torch.stack(states, 1), torch.cat(states), states[-1] * len(states)


def branch_in_a_loop(x):
    marks = torch.zeros(3, device=x.device)
    for index in torch.nonzero(x[0] > 0)[:, 0]:
        if x[:, index].sum() > 1:
            marks[index] = 2
        else:
            marks[index] = 1
    return marks


def padded_if_needed(x):
    if x.size(0) % 4 != 0:
        x = torch.cat([x, x.new_zeros(4 - x.size(0) % 4, 3)])
    return x.reshape(-1, 4, 3).sum(1)


def by_length(x):
    if x.size(0) == 1:
        return x[0] * 5
    return x[:4].sum(0) if x.size(0) > 4 else x.mean(0)


def halving_until_short(x):
    total, length = x[0], x.size(0)
    while length > 2:
        total, length = total + x[length - 1], length // 2
    return total


def over_unbound_rows(x):
    rows, state = x.unbind(0), x[0] * 0
    states: list[Tensor] = []
    for k in range(len(rows)):
        state = (state + rows[k]).tanh()
        states += [state]
    rows[-1].add_(1)
    return torch.stack(states)


def with_tasks_and_lists(x):
    order: list[int] = x[0].argsort().tolist()
    whole, rest = divmod(x.size(0), 3)
    return torchscript.wait(torchscript.fork(torch.sin, x))[:, order[0]] + (whole << 2) + rest


@pytest.mark.parametrize(
    "function",
    [
        *(padded_if_needed, by_length, halving_until_short, over_unbound_rows),
        with_tasks_and_lists,
        *(early_return, numbers_by_branch, sizes_by_branch, write_in_a_branch),
        *(until_small, over_rows, collecting_until, branch_in_a_loop),
    ],
)
def test_one_engine_takes_every_path(function, device):
    compiled = torch_kiln.compile(
        as_script(function), inputs=[batches(3)], device=device, require_full_compilation=True
    )
    for rows, scale, shift in ((1, 1, 1), (2, 0.1, -1), (5, 1, 0), (8, 1, 2), (3, 0.01, 0)):
        ours = torch.randn(rows, 3, device=device) * scale + shift
        theirs = ours.clone()
        with NoArithmetic():
            actual = compiled(ours)
        assert_same((actual, ours), (function(theirs), theirs))


def flat_if_single(x):
    return x[0] if x.size(0) < 2 else x + 1


def causal_if_several(x):
    keys = x.t() @ x
    return F.scaled_dot_product_attention(x, keys, keys, is_causal=x.size(0) > 1)


@pytest.mark.parametrize("function", [flat_if_single, causal_if_several])
def test_a_side_that_no_engine_can_hold_is_refused(function, device):
    compiled = torch_kiln.compile(
        as_script(function), inputs=[batches(3)], device=device, require_full_compilation=True
    )
    x = torch.randn(5, 3, device=device)
    assert_same(compiled(x), function(x))
    with pytest.raises(torch_kiln.InputError, match="accepts"):
        compiled(x[:1])


def checked(x):
    if x.amin() < 0:
        raise ValueError("negative")
    return x.sqrt()


def test_a_branch_that_raises(device):
    x = torch.rand(2, 3, device=device)
    compiled = torch_kiln.compile(
        as_script(checked), inputs=[x], require_full_compilation=True, device=device
    )
    with pytest.raises(torch_kiln.InputError):
        compiled(-x)
    assert_same(compiled(x), x.sqrt())


def ranks_by_branch(x):
    return x if x.sum() > 0 else x[0]


def lengths_by_branch(x):
    parts = [x]
    if x.sum() > 0:
        parts.append(x)
    return torch.cat(parts)


def write_after_sharing(x):
    y = x * 1
    z = y if x.sum() > 0 else y * 2
    z += 1
    return y


def growing(x):
    while x.numel() < x.abs().sum() * 4 and x.numel() < 50:
        x = torch.cat([x, x])
    return x


def reading_its_list(x):
    parts = [x]
    for _ in range(int(x.sum().abs())):
        parts.append(parts[-1] + 1)
    return torch.stack(parts)


@pytest.mark.parametrize(
    "function", [ranks_by_branch, lengths_by_branch, write_after_sharing, growing, reading_its_list]
)
def test_what_no_engine_can_hold_stays_in_pytorch(function, device, warnings):
    script, x = as_script(function), torch.ones(2, 3, device=device)
    compiled = torch_kiln.compile(script, inputs=[x], device=device)
    assert_same([compiled(x), compiled(-x)], [function(x), function(-x)])
    assert "runs in PyTorch" in warnings()[0]
    with pytest.raises(AssertionError, match="require_full_compilation"):
        torch_kiln.compile(script, inputs=[x], device=device, require_full_compilation=True)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3))

    def forward(self, x):
        before = self.last
        self.last = before + x
        return before


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("kind, is_engine", [(Remembering, True), (Counting, False)])
def test_attributes_that_a_call_sets(kind, is_engine, device, warnings):
    model, x = kind().to(device), torch.randn(3, device=device)
    compiled = torch_kiln.compile(torchscript.script(kind().to(device)), inputs=[x], device=device)
    assert_same([compiled(x) for _ in range(3)], [model(x) for _ in range(3)])
    assert bool(warnings()) != is_engine


class Pasting(nn.Module):
    def forward(self, masks, boxes, scores, labels) -> tuple[Tensor, Tensor]:
        found = torch.where(scores > 0.5)[0]
        kept = found[batched_nms(boxes[found], scores[found], labels[found], 0.3)]
        return kept, paste_masks_in_image(masks[kept], boxes[kept], (20, 30))


def test_suppression_and_mask_pasting(device):
    def inputs(lift):
        corners = torch.rand(12, 2) * torch.tensor([24, 15])
        boxes = torch.cat([corners, corners + torch.rand(12, 2) * 12], 1)
        values = torch.rand(12, 1, 7, 7), boxes, torch.rand(12) * lift, torch.randint(2, (12,))
        return [x.to(device) for x in values]

    compiled = torch_kiln.compile(
        torchscript.script(Pasting()),
        inputs=inputs(1),
        device=device,
        require_full_compilation=True,
    )
    for lift in (1, 0, 9):
        args = inputs(lift)
        with NoArithmetic():
            actual = compiled(*args)
        assert_same(actual, Pasting()(*args))
