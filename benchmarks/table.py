"""Prints the table of a benchmark's JSON file, and can put it into docs/performance.md."""

from __future__ import annotations

import argparse
import collections
import json
import math
import statistics
from pathlib import Path
from typing import Any

Result = dict[str, Any]

DOCS = Path(__file__).parent.parent / "docs" / "performance.md"
# The measured FLOP and bytes of a microsecond, by GPU. TF32 runs at half the rate.
_PEAKS = {"H100": (800e6, 3e6), "H200": (800e6, 4.3e6)}
# The least time that a workload could take guides tuning. The manual leaves it out.
_FLOOR_COLUMNS = "Floor", "Over floor"
_PEERS = ("eager", "inductor", "reduce_overhead")
# Kiln's error against float64 may be this many times eager's.
_ERROR_LIMIT = 1.5
_PROFILE_LINES = 12


def _figure(result: Result, runner: str, key: str) -> float:
    """NaN stands for what was not measured."""
    return result["runners"].get(runner, {}).get(key, math.nan)


def _best_peer(result: Result, key: str) -> float:
    figures = (_figure(result, peer, key) for peer in _PEERS)
    return min((each for each in figures if not math.isnan(each)), default=math.nan)


def _portable(result: Result) -> list[str]:
    """The architectures for which the GPU stood in."""
    return [each for each in result["runners"] if each.startswith("sm_")]


def is_accurate(result: Result) -> bool:
    limit = _ERROR_LIMIT * _figure(result, "eager", "error")
    ours = {"kiln", *({"backend"} & {*result["runners"]}), *_portable(result)}
    return all(_figure(result, each, "error") <= limit for each in ours)


def _floor(result: Result) -> float:
    steps = result["runners"].get("kiln", {}).get("profile")
    peaks = [each for gpu, each in _PEAKS.items() if gpu in result.get("device", "")]
    if not steps or not peaks:
        return math.nan
    peak_flops, peak_bytes = peaks[0]
    flops, weights = (sum(step[key] for step in steps) for key in ("flops", "weight_bytes"))
    return max(flops / peak_flops * (2 if result["is_float32"] else 1), weights / peak_bytes)


def failures(result: Result) -> list[str]:
    records = {"worker": result, **result["runners"]}
    return [f"{name}: {each['failure']}" for name, each in records.items() if "failure" in each]


def _time(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.{int(value < 100)}f}"


def megabytes(count: int) -> str:
    return f"{count / 1e6:.1f}"


def _ratio(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.2f}x"


def _accuracy(result: Result) -> str:
    if "error" not in result["runners"].get("kiln", {}):
        return "failed"
    errors = " / ".join(f"{_figure(result, each, 'error'):.1e}" for each in ("kiln", "eager"))
    return errors if is_accurate(result) else f"**{errors}: too large**"


def _speedups(result: Result) -> dict[str, float]:
    return {
        "GPU speedup": _best_peer(result, "gpu") / _figure(result, "kiln", "gpu"),
        "Call speedup": _best_peer(result, "call") / _figure(result, "kiln", "call"),
        "Backend speedup": _figure(result, "reduce_overhead", "call")
        / _figure(result, "backend", "call"),
    }


def _slowdowns(result: Result) -> dict[str, float]:
    own = _figure(result, "kiln", "gpu")
    return {f"{arch} / Kiln": _figure(result, arch, "gpu") / own for arch in _portable(result)}


def _portable_cells(result: Result) -> dict[str, str]:
    cells = {}
    for arch, (heading, ratio) in zip(_portable(result), _slowdowns(result).items(), strict=True):
        cells |= {f"{arch} GPU": _time(_figure(result, arch, "gpu")), heading: _ratio(ratio)}
    return cells


def _row(result: Result) -> dict[str, str]:
    speedups = _speedups(result)
    return {
        "Eager GPU": _time(_figure(result, "eager", "gpu")),
        "Inductor GPU": _time(_figure(result, "inductor", "gpu")),
        "Kiln GPU": _time(_figure(result, "kiln", "gpu")),
        "GPU speedup": _ratio(speedups["GPU speedup"]),
        "Floor": _time(_floor(result)),
        "Over floor": _ratio(_figure(result, "kiln", "gpu") / max(_floor(result), 1)),
        "Eager call": _time(_figure(result, "eager", "call")),
        "Best peer call": _time(_best_peer(result, "call")),
        "Kiln call": _time(_figure(result, "kiln", "call")),
        "Call speedup": _ratio(speedups["Call speedup"]),
        "Inductor graphs call": _time(_figure(result, "reduce_overhead", "call")),
        "Backend call": _time(_figure(result, "backend", "call")),
        "Backend speedup": _ratio(speedups["Backend speedup"]),
        "Error, Kiln / eager": _accuracy(result),
        **_portable_cells(result),
    }


def summary(result: Result) -> str:
    cells = [f"{heading} {cell}" for heading, cell in _row(result).items() if cell]
    return "; ".join(cells + [each[:300] for each in failures(result)])


def render(results: Result, without: tuple[str, ...] = ()) -> str:
    """The table in Markdown, without the columns that were not measured."""
    workloads = results["workloads"]
    rows = {name: _row(result) for name, result in workloads.items()}
    headings = [h for h in max(rows.values(), key=len) if any(row.get(h) for row in rows.values())]
    headings = [each for each in headings if each not in without]
    ratios = [_speedups(result) | _slowdowns(result) for result in workloads.values()]
    # A mean over only the workloads that worked would flatter, so one NaN blanks it.
    means = {
        heading: _ratio(
            math.exp(statistics.fmean(math.log(each.get(heading, math.nan)) for each in ratios))
        )
        for heading in max(ratios, key=len)
    }
    if any(means.values()):
        rows["geometric mean"] = means
    machine = next((each for each in workloads.values() if "device" in each), None)
    caption = f"{machine['device']}, PyTorch {machine['torch']}, " if machine else ""
    caption += f"`optimization_level={results['optimization_level']}`. Times are microseconds."
    return caption + "\n\n" + markdown("Workload", headings, rows)


def markdown(corner: str, headings: list[str], rows: dict[str, dict[str, str]]) -> str:
    lines = [[corner, *headings], ["---", *["---:"] * len(headings)]]
    lines += [[name, *(row.get(heading, "") for heading in headings)] for name, row in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def details(results: Result, profiles: bool, every_step: bool = False) -> str:
    """The logs of what failed, and the profiles if they are wanted."""
    lines = []
    for name, result in results["workloads"].items():
        if "log" in result:
            lines += [f"== {name} failed", result["log"][-1200:]]
        for runner, record in result["runners"].items():
            if profiles and (steps := record.get("profile")):
                title = name if runner == "kiln" else f"{name} as {runner}"
                total = sum(step["microseconds"] for step in steps)
                lines.append(f"== {title}: {len(steps)} steps, {total:.1f} us")
                lines += map(_step, steps) if every_step else _costliest(steps)
    return "\n".join(lines)


def _step(step: Result) -> str:
    return f"{step['microseconds']:9.1f}  {step['tactic']}  {step['name']}"


def _costliest(steps: list[Result]) -> list[str]:
    """A line for each tactic, with its slowest step."""
    groups = collections.defaultdict(list)
    for step in steps:
        groups[step["tactic"]].append((step["microseconds"], step["name"]))
    totals = {tactic: sum(time for time, _ in group) for tactic, group in groups.items()}
    return [
        "{:9.1f} {:4}x {}  (slowest {:.1f}: {:.60})".format(
            totals[tactic], len(groups[tactic]), tactic, *max(groups[tactic])
        )
        for tactic in sorted(totals, key=totals.__getitem__, reverse=True)[:_PROFILE_LINES]
    ]


def replace_in_docs(name: str, table: str) -> None:
    """Puts `table` between the page's two comments for `name`."""
    text, begin, end = DOCS.read_text(), f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    DOCS.write_text(text[: text.index(begin)] + begin + table + text[text.index(end) :])


def write_docs(results: Result) -> None:
    name = "large" if results.get("is_large") else "table"
    replace_in_docs(name, render(results, without=_FLOOR_COLUMNS))
    if name == "table":
        _plot(results)


def _plot(results: Result) -> None:
    from matplotlib import pyplot

    workloads = results["workloads"]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kiln"})
    figure, axes = pyplot.subplots(figsize=(7, 5), layout="constrained")
    for offset, heading in ((-0.2, "GPU speedup"), (0.2, "Call speedup")):
        speedups = [_speedups(result)[heading] for result in workloads.values()]
        bars = axes.barh([k + offset for k in range(len(speedups))], speedups, 0.4, label=heading)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("The best peer's time over Kiln's")
    axes.legend()
    figure.savefig(DOCS.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table", description=__doc__)
    parser.add_argument("json", type=Path, help="the file that benchmarks.run --json wrote")
    parser.add_argument("--steps", action="store_true", help="list every step of each profile")
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    results = json.loads(options.json.read_text())
    print(details(results, options.steps, options.steps), render(results), sep="\n")
    if options.write_docs:
        write_docs(results)


if __name__ == "__main__":
    main()
