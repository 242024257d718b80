"""Run the kernel tests on every instruction set that the CPU supports."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import softlogit as sl

BUILD_INFO = sl.build_info()


def run_python(simd, *arguments):
    environment = {**os.environ, "SOFTLOGIT_SIMD": simd}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("simd", BUILD_INFO["simd_available"])
def test_kernel_tests_pass_on_instruction_set(simd):
    selection_process = run_python(
        simd, "-c", "import softlogit; print(softlogit.build_info()['simd'])"
    )
    assert selection_process.stdout.strip() == simd
    if simd != BUILD_INFO["simd"]:
        directory = Path(__file__).parents[1]
        names = [
            "test_kernels.py",
            "test_thread_counts.py",
            "loss/test_int16_pass.py",
            "data/test_half_loader.py",
        ]
        test_paths = [directory / name for name in names]
        test_process = run_python(
            simd, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *test_paths
        )
        assert test_process.returncode == 0, test_process.stdout


def test_import_raises_on_unknown_instruction_set():
    assert "SOFTLOGIT_SIMD=mmx" in run_python("mmx", "-c", "import softlogit").stderr
