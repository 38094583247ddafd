"""What the process of the fixture `run_script` does. It has to be importable by name."""

import os
import runpy


def run_in(folder, script):
    os.chdir(folder)
    runpy.run_path(script, run_name="__main__")
