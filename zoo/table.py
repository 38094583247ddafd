"""Writes the zoo's results as the table in docs/models.md."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

_PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_HEADINGS = "Model", "Sizes that vary", "Dtype", "Error", "Eager's error", "Eager, ms", "Kiln, ms"


def summary(result: dict[str, Any]) -> str:
    if "failure" in result:
        return f"FAILED: {result['failure']}"
    text = f"error {result['error']:.1e}, built in {result['build_seconds']:.0f} s"
    text += f", {result['programs']} program(s) for {result['points']} point(s)"
    text += f", a refit gives {result['refit']}"
    if "kiln_us" in result:
        text += f", {result['eager_us'] / result['kiln_us']:.2f} times as fast as eager"
    return text


def render(report: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [(*_HEADINGS, "Speedup"), ("---",) * 3 + ("---:",) * 5]
    for name, result in report["models"].items():
        if "failure" in result:
            rows.append((name, "fails", *[""] * 6))
            continue
        ranges = [
            f"{key} {low}-**{opt}**-{high}" for key, (low, opt, high) in result["ranges"].items()
        ]
        errors = (f"{result[key]:.1e}" if result[key] else "" for key in ("error", "eager_error"))
        times = ["", "", ""]
        if "kiln_us" in result:
            eager, kiln = result["eager_us"], result["kiln_us"]
            times = [f"{eager / 1e3:.2f}", f"{kiln / 1e3:.2f}", f"{eager / kiln:.1f}"]
        sizes = ", ".join(ranges) or f"boxes, here {result['boxes']}"
        rows.append((name, sizes, result["dtype"], *errors, *times))
    heading = "On {device}, with PyTorch {torch} and `optimization_level={level}`:".format(**report)
    return "\n".join([heading, "", *(f"| {' | '.join(row)} |" for row in rows)])


def write_docs(report: dict[str, Any]) -> None:
    table = f"<!-- table -->\n{render(report)}\n<!-- end -->"
    page = re.sub(r"<!-- table -->.*<!-- end -->", lambda _: table, _PAGE.read_text(), flags=re.S)
    _PAGE.write_text(page)
