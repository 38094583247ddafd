"""The result of `profile`, as text, as a Perfetto trace and as an HTML page."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from html import escape
from pathlib import Path

from .._pickles import stable_pickle

_SLOWEST = 5
_HEAD = """<!doctype html><html lang=en><meta charset=utf-8><title>Kiln profile</title>
<meta name=viewport content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 14px/1.5 system-ui, sans-serif; margin: 2em auto; padding: 0 1em; max-width: 80em }
h2 { margin: 1.6em 0 .4em; font-size: 1.15em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #8884; white-space: nowrap }
.text { text-align: left; white-space: normal; overflow-wrap: anywhere; min-width: 8em }
.bar { display: grid; width: 12em }
.bar i { grid-area: 1 / 1; height: 10px; background: #e08a3c }
.bar b { grid-area: 1 / 1; height: 4px; align-self: center; background: #27577d }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
</style>"""


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Step:
    """One fused step of an engine, or a whole segment that runs in PyTorch.

    Attributes:
        segment: The name of its segment.
        name: What it computes.
        tactic: The kernel that was chosen for it, or "PyTorch".
        microseconds: Its measured time.
        flops: Its floating-point operations.
        bytes: Its memory traffic.
        floor: The microseconds that its arithmetic or its traffic would need at the peak rates.
    """

    segment: str
    name: str
    tactic: str
    microseconds: float
    flops: float = 0
    bytes: float = 0
    # The microseconds that its arithmetic or its memory traffic needs at the device's peak rates.
    floor: float = 0


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Segment:
    """A part of a compiled module: one engine, or consecutive ops that run in PyTorch.

    Attributes:
        name: Its name among the module's children, such as "_run_on_acc_0".
        is_engine: False if it runs in PyTorch.
        weight_bytes: The memory of an engine's weights.
        scratch_bytes: The most temporary memory that the engine holds during the call.
    """

    name: str
    is_engine: bool
    weight_bytes: int
    scratch_bytes: int


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Profile:
    """The result of `profile`. It prints as a table.

    Attributes:
        steps: The `Step`s of the call, in the order in which they run.
        segments: The `Segment`s that they belong to.
        fallbacks: A line for each op that runs in PyTorch, with the reason.
        peaks: The device, and the measured peak rates from which each step's `floor` is computed.
        kept_wide: A line for each op or layer that calibration kept at its original precision.
    """

    steps: list[Step]
    segments: list[Segment]
    # What runs in PyTorch, and why.
    fallbacks: str
    # The device, and the rates behind the floors.
    peaks: str
    # What calibration kept in float32, and why.
    kept_wide: str = ""

    @property
    def microseconds(self) -> float:
        """The total time of the steps."""
        return sum(step.microseconds for step in self.steps)

    def __str__(self) -> str:
        row, lines = "{:>10} {:>6} {:>10}  {:<24} {}".format, []
        for segment in self.segments:
            lines += [self._title(segment), row("us", "share", "floor", "tactic", "step")]
            for step in (each for each in self.steps if each.segment == segment.name):
                share = f"{step.microseconds / (self.microseconds or 1):.1%}"
                times = f"{step.microseconds:.1f}", share, f"{step.floor:.1f}"
                lines.append(row(*times, step.tactic, step.name))
        notes = {"In PyTorch": self.fallbacks, "Kept in float32": self.kept_wide}
        return "\n".join([*lines, *(f"{title}:\n{text}" for title, text in notes.items() if text)])

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON trace for ui.perfetto.dev, with the steps end to end."""
        write_trace(self.steps, path)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a self-contained HTML page."""
        Path(path).write_text(_render_page(self), encoding="utf-8")

    def _title(self, segment: Segment) -> str:
        if not segment.is_engine:
            return f"{segment.name}: PyTorch"
        weights, scratch = segment.weight_bytes / 1e6, segment.scratch_bytes / 1e6
        return f"{segment.name}: {weights:.1f} MB of weights, {scratch:.1f} MB of scratch"


def write_trace(steps: Sequence[Step], path: str | os.PathLike[str]) -> None:
    starts = itertools.accumulate((step.microseconds for step in steps), initial=0.0)
    events = [
        {"name": step.name, "cat": step.segment, "ph": "X", "pid": 0, "tid": 0, "ts": start}
        | {"dur": step.microseconds, "args": dataclasses.asdict(step)}
        for step, start in zip(steps, starts, strict=False)
    ]
    Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def _render_page(profile: Profile) -> str:
    floor = sum(step.floor for step in profile.steps)
    parts = [
        _HEAD,
        f"<h1>{profile.microseconds:,.1f} us in {len(profile.steps)} steps</h1>",
        f"<p>Their floors add up to {floor:,.1f} us. A floor is the time that a step's arithmetic "
        "or memory traffic needs at the rates measured here with a large matmul and a large copy "
        f"({escape(profile.peaks)}). A step whose data is in a cache can beat it.</p>",
        "<h2>Segments</h2>",
        _segments(profile),
    ]
    if profile.fallbacks:
        parts += ["<h2>Why ops run in PyTorch</h2>", f"<pre>{escape(profile.fallbacks)}</pre>"]
    if len(profile.steps) > 2 * _SLOWEST:
        slowest = sorted(profile.steps, key=lambda step: step.floor - step.microseconds)
        parts += ["<h2>Furthest above their floors</h2>", _steps(profile, slowest[:_SLOWEST])]
    for segment in profile.segments:
        own = [step for step in profile.steps if step.segment == segment.name]
        parts += [f"<h2>Steps of {escape(segment.name)}</h2>", _steps(profile, own)]
    if profile.kept_wide:
        parts += ["<h2>Why ops stay in float32</h2>", f"<pre>{escape(profile.kept_wide)}</pre>"]
    return "\n".join(parts)


def _segments(profile: Profile) -> str:
    rows = []
    for segment in profile.segments:
        times = [step.microseconds for step in profile.steps if step.segment == segment.name]
        sizes = (f"{n / 1e6:,.2f}" for n in (segment.weight_bytes, segment.scratch_bytes))
        numbers = [f"{sum(times):,.1f}", *([len(times), *sizes] if segment.is_engine else [""] * 3)]
        rows.append(_row("td", numbers, segment.name, "Kiln" if segment.is_engine else "PyTorch"))
    titles = ["Time, us", "Steps", "Weights, MB", "Scratch, MB"]
    return _table(_row("th", titles, "Segment", "Runs in"), rows)


def _steps(profile: Profile, steps: Sequence[Step]) -> str:
    longest = max((max(each.microseconds, each.floor) for each in profile.steps), default=0) or 1
    rows = []
    for step in steps:
        time, floor = step.microseconds, step.floor
        bar = (
            f'<span class=bar><i style="width:{time / longest:.1%}"></i>'
            f'<b style="width:{floor / longest:.1%}"></b></span>'
        )
        rates = (f"{n / time / 1e3:,.0f}" if n and time else "" for n in (step.bytes, step.flops))
        share = f"{time / (profile.microseconds or 1):.1%}"
        numbers = [f"{time:,.1f}", f"{floor:,.1f}" if floor else "", bar, share, *rates]
        rows.append(_row("td", numbers, step.tactic, step.name))
    titles = ["Time, us", "Floor, us", "Time and floor", "Share", "GB/s", "GFLOP/s"]
    return _table(_row("th", titles, "Tactic", "Step"), rows)


def _row(tag: str, markup: Sequence[object], *texts: str) -> str:
    cells = [f"<{tag}>{cell}</{tag}>" for cell in markup]
    cells += [f"<{tag} class=text>{escape(text)}</{tag}>" for text in texts]
    return f"<tr>{''.join(cells)}</tr>"


def _table(heading: str, rows: Sequence[str]) -> str:
    return "\n".join(["<div class=table><table>", heading, *rows, "</table></div>"])
