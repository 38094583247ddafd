"""AOTInductor's packages. PyTorch imports Inductor only when one of these is called."""

from __future__ import annotations

from typing import IO, Any

import torch
from torch.export import ExportedProgram


def save_package(program: ExportedProgram, file: IO[bytes], configs: dict[str, Any]) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=file, inductor_configs=configs)


def load_package(file: IO[bytes], device_index: int) -> Any:
    return torch._inductor.aoti_load_package(file, device_index=device_index)
