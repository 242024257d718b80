"""A helper that runs a Python program in a new interpreter."""

import os
import subprocess
import sys
import textwrap


def run_program(program, **variables):
    """Run the source code `program`, and return its standard output split at whitespace.

    The environment has no thread count variables other than those in `variables`.
    """
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    process = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=120
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.split()
