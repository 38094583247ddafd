"""Models that are sharded with DTensor, in two processes over gloo, and NCCL on one GPU."""

import copy
import datetime
import gc
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_kiln
from comparing import Function, assert_same
from torch_kiln._runtime.borrowing_engine import BorrowingEngine


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (-1, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, [32]))))


def check(rank, mesh, splits_tokens):
    torch.manual_seed(0)
    whole, x = Block().eval(), torch.randn(2, 6, 32)
    layout = Shard(1) if splits_tokens else None
    plan = {name: ColwiseParallel(input_layouts=layout) for name in ("q", "k", "v", "up")}
    plan |= {name: RowwiseParallel(output_layouts=layout) for name in ("out", "down")}
    sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)
    options = {"device": "cpu", "min_block_size": 1, "require_full_compilation": True}
    options["use_distributed_mode_trace"] = splits_tokens
    compiled = torch.compile(sharded, backend="kiln", options=options, dynamic=False)
    torch_kiln.distributed.setup_nccl_for_torch_tensorrt()
    torch_kiln.distributed.set_distributed_mode(dist.group.WORLD, compiled)
    own = lambda y: y.chunk(2, 1)[rank] if splits_tokens else y
    with (
        torch_kiln.distributed.distributed_context(dist.group.WORLD, compiled) as module,
        mock.patch.object(
            BorrowingEngine, "__call__", autospec=True, side_effect=BorrowingEngine.forward
        ) as engines,
    ):
        for _ in range(2):
            assert_same(module(own(x)), own(whole(x)))
            for model in whole, sharded:
                model.up.weight.mul_(2)
    (engine,) = {call.args[0].engine for call in engines.call_args_list}
    kinds = ["all_gather", "reduce_scatter"] if splits_tokens else ["all_reduce"]
    assert all(f"run collective {kind}" in engine.listing() for kind in kinds)


def check_collectives(device, ranks, path):
    """Each kind and reduction, on inputs and outputs of the engine and on values inside it."""
    ops, group = torch.ops._c10d_functional, dist.group.WORLD.group_name

    def forward(x, counts):
        everyone = ops.wait_tensor(ops.all_gather_into_tensor(x, ranks, group))
        part = ops.wait_tensor(ops.reduce_scatter_tensor(everyone.sin(), "sum", ranks, group))
        reduced = [ops.all_reduce(counts, kind, group) for kind in ("sum", "max", "min", "product")]
        return (
            part * 2,
            ops.wait_tensor(ops.all_reduce(part, "max", group)),
            *map(ops.wait_tensor, reduced),
        )

    model = Function(forward)
    rows = torch_kiln.Input(min_shape=(1, 5), opt_shape=(4, 5), max_shape=(64, 5))
    torch.manual_seed(dist.get_rank())
    counts = torch.randint(9, (7,), device=device)
    settings = {"device": device, "require_full_compilation": True}
    compiled = torch_kiln.compile(model, inputs=[rows, counts], **settings)
    torch_kiln.save(compiled, path)
    for each in compiled, torch_kiln.load(path, device=device):
        for size in 4, 4, 4, 33:  # From the second call on it is a CUDA graph.
            x, counts = torch.randn(size, 5, device=device), torch.randint_like(counts, 9)
            assert_same(each(x, counts), model(x, counts))


@torch.no_grad()
def run(rank, store):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for splits_tokens in False, True:
        torch.compiler.reset()
        check(rank, mesh, splits_tokens)
    check_collectives("cpu", 2, store.with_name(f"{rank}.kiln"))
    dist.destroy_process_group()


def test_a_sharded_block_matches_the_whole_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run, (tmp_path / "store",), 2)
    with pytest.raises(torch_kiln.InputError, match="process group '0', which does not exist"):
        torch_kiln.load(tmp_path / "0.kiln", device="cpu")(torch.ones(4, 5), torch.ones(7).long())


def test_the_example_runs_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = Path(__file__).parents[2] / "examples/tensor_parallel.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", example]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and result.stdout.count("agrees") == 2, result.stderr


if torch.cuda.is_available():

    @torch.no_grad()
    def run_alone(rank, store):
        dist.init_process_group("nccl", f"file://{store}", datetime.timedelta(seconds=60), 1, rank)
        check_collectives("cuda", 1, store.with_name("model.kiln"))
        gc.collect()  # NCCL does not end a communicator that a graph still uses.
        dist.destroy_process_group()

    @pytest.mark.cuda
    def test_nccl_steps_at_world_size_one(tmp_path, monkeypatch):
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run_alone, (tmp_path / "store",), 1)
