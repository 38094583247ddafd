"""Runs a program that was written for Torch-TensorRT on Kiln."""

import argparse
import os
import sys

from ._compat.alias import alias_torch_tensorrt

parser = argparse.ArgumentParser(
    prog="python -m torch_kiln",
    usage="%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]",
    description=__doc__,
)
if sys.argv[1:2] in ([], ["-h"], ["--help"]):
    parser.print_help()
    sys.exit(0 if sys.argv[1:] else 2)
alias_torch_tensorrt()
# A fresh interpreter gives the program its usual __main__, path and arguments.
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
