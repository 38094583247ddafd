"""Shards a feed-forward block with DTensor, and runs it as one engine on each rank.

torchrun --nproc-per-node 2 examples/tensor_parallel.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_kiln  # noqa: F401

ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
mesh = init_device_mesh(device, (ranks,))

torch.manual_seed(0)
whole = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)).to(device)
x = torch.randn(8, 256).to(device)
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)

options = {"device": device, "require_full_compilation": True}
fast = torch.compile(sharded, backend="kiln", options=options)
with torch.no_grad():
    torch.testing.assert_close(fast(x), whole(x))
print(f"rank {dist.get_rank()} agrees with the whole model")

torch.compiler.reset()  # NCCL keeps a communicator for as long as an engine uses it.
dist.destroy_process_group()
