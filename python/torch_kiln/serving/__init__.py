"""Runs engines on Ray. `kiln serve` is `python -m torch_kiln.serving`."""

from ._cluster import init_ray

__all__ = ["init_ray"]
