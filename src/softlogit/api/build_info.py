"""The configuration of the installed build."""

from importlib.metadata import version
from typing import Any

from softlogit.kernels.runtime import parallel, resources


def build_info() -> dict[str, Any]:
    """Return the version, SIMD instruction sets, default thread count and memory limit.

    Returns
    -------
    dict
        With the keys "version", "simd", "simd_available", "openmp", "n_threads" (the default) and
        "memory_limit" (in GiB).
    """
    return {
        "version": version("softlogit"),
        "simd": parallel.INSTRUCTION_SET,
        "simd_available": parallel.SUPPORTED_INSTRUCTION_SETS,
        "openmp": parallel.HAS_OPENMP,
        "n_threads": resources.get_default_thread_count(),
        "memory_limit": resources.get_memory_limit() / 2**30,
    }
