"""Scores a Parquet data set offline with Ray Data, on one copy of an engine for each GPU.

Needs `pip install 'torch-kiln[serve]'`. It makes a model and some data in the folder that it is
given, and writes the scores there. On a cluster, every node must see that folder.
"""

import argparse
from pathlib import Path

import numpy as np
import ray
import torch

import torch_kiln
from torch_kiln.serving import init_ray

FEATURES, MOST_ROWS = 32, 256


class Scorer:
    """Ray makes one in each worker, and shows it only the GPU that is its own."""

    def __init__(self, path, device):
        self.engine, self.device = torch_kiln.load(path, device=device), device

    def __call__(self, batch):
        scores = self.engine(torch.tensor(batch["features"], device=self.device))
        return {"id": batch["id"], "scores": scores.cpu().numpy()}


def made_up(batch):
    angles = np.outer(batch["id"], np.arange(1, FEATURES + 1))
    return {"id": batch["id"], "features": np.sin(angles).astype(np.float32)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--address", help="of a Ray cluster to join")
options = parser.parse_args()
folder = options.folder.resolve()
folder.mkdir(parents=True, exist_ok=True)

init_ray(options.address)
gpus = int(ray.cluster_resources().get("GPU", 0))
ray.data.range(1000).map_batches(made_up).write_parquet(folder / "features", mode="overwrite")

# The last batch may be short, so the range starts at one row.
model = torch.nn.Sequential(torch.nn.Linear(FEATURES, 64), torch.nn.GELU(), torch.nn.Linear(64, 3))
rows = torch_kiln.Input(
    min_shape=(1, FEATURES), opt_shape=(MOST_ROWS, FEATURES), max_shape=(MOST_ROWS, FEATURES)
)
torch_kiln.save(torch_kiln.compile(model.eval(), inputs=[rows]), folder / "model.kiln")

scored = ray.data.read_parquet(folder / "features").map_batches(
    Scorer,
    fn_constructor_args=(folder / "model.kiln", "cuda" if gpus else "cpu"),
    batch_size=MOST_ROWS,
    num_cpus=0,
    num_gpus=1 if gpus else 0,
    compute=ray.data.ActorPoolStrategy(size=gpus or 1),
)
scored.write_parquet(folder / "scores", mode="overwrite")
print(f"The scores are in {folder / 'scores'}")
