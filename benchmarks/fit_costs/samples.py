"""The file of measured times. It holds its problems' graphs, so that fitting needs nothing else."""

import dataclasses
import json
import re
from pathlib import Path

from torch_kiln import _core


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    multiprocessors: int
    bandwidth: int | None = None  # Bytes a microsecond, if not those of a typical GPU of `arch`.

    def estimator(self, graph: str) -> _core.Estimator:
        return _core.Estimator(_core.parse(graph), self.arch, self.multiprocessors, self.bandwidth)


@dataclasses.dataclass(frozen=True)
class Sample:
    problem: str
    step: int
    tactic: str
    microseconds: float


@dataclasses.dataclass
class Measurements:
    gpu: Gpu
    graphs: dict[str, str]  # By problem.
    samples: list[Sample]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1))

    @staticmethod
    def load(paths: list[Path]) -> "Measurements":
        """Joins the files, which must come from one model of GPU."""
        first, *others = map(_read, paths)
        for other in others:
            if other.gpu != first.gpu:
                raise ValueError(f"the times are from both {first.gpu} and {other.gpu}")
            for name, graph in other.graphs.items():
                if first.graphs.setdefault(name, graph) != graph:
                    raise ValueError(f"the files have different problems that are called '{name}'")
            first.samples += other.samples
        return first


def _read(path: Path) -> Measurements:
    try:
        fields = json.loads(path.read_text())
        samples = [Sample(**each) for each in fields["samples"]]
        return Measurements(Gpu(**fields["gpu"]), fields["graphs"], samples)
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a file of `fit_costs measure`: {error!r}") from None


def kernel_of(tactic: str) -> str:
    """The words that lead a tactic's name and say which kernel it is: "wgmma halo", "thin"."""
    return re.match(r"\w+( (halo|march|decoding|sparse|wgmma|persistent))?", tactic)[0]
