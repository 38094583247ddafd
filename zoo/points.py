"""Chooses the sizes, besides the least, typical and largest, at which a model is called."""

from __future__ import annotations

import itertools
import math
import random

from .case import Case

COUNT = 20


def points_of(case: Case) -> list[dict[str, int]]:
    """Twenty different points of the range, the same in each run, or all if there are no more."""
    axes = [
        [n for n in range(low, high + 1) if case.takes(name, n)]
        for name, (low, _, high) in case.ranges.items()
    ]
    is_few = math.prod(map(len, axes)) <= COUNT
    points = itertools.product(*axes) if is_few else _drawn(axes)
    return [dict(zip(case.ranges, point, strict=True)) for point in points]


def _drawn(axes: list[list[int]]) -> list[tuple[int, ...]]:
    generator = random.Random(0)

    def draw(sizes: list[int]) -> int:
        # Each octave is as likely as the next: small sizes take most branches, and least time.
        return generator.choices(sizes, [1 / n for n in sizes])[0]

    # One point is odd on every axis that allows it, and each axis is at its least size in one.
    points = {tuple(draw([n for n in sizes if n % 2 and n > 1] or sizes) for sizes in axes)}
    for least in axes:
        points.add(tuple(sizes[0] if sizes is least else draw(sizes) for sizes in axes))
    while len(points) < COUNT:
        points.add(tuple(map(draw, axes)))
    return sorted(points)
