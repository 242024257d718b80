"""Tests of CPU and memory limits, with mock cgroups like those of Slurm, systemd and Docker."""

import sys

import pytest

import softlogit as sl
from softlogit.kernels.runtime import resources

if sys.platform != "linux":
    pytest.skip("Only Linux has cgroups.", allow_module_level=True)

import proclimits

GIB = 2**30
MACHINE_GIB = 256
MACHINE_CPUS = 64


def make_v2_files(cpus, gib):
    return {
        "cpu.max": f"{round(cpus * 100_000) if cpus else 'max'} 100000",
        "memory.max": gib * GIB if gib else "max",
        "memory.current": 4096,
        "memory.stat": "inactive_file 0",
    }


def make_v1_files(cpus, gib):
    return {
        "cpu.cfs_quota_us": round(cpus * 100_000) if cpus else -1,
        "cpu.cfs_period_us": 100_000,
        "memory.limit_in_bytes": gib * GIB if gib else 2**63 - 4096,
        "memory.usage_in_bytes": 4096,
        "memory.stat": "total_inactive_file 0",
    }


# The start of the line in /proc/self/cgroup, and the end of that in /proc/self/mountinfo.
LAYOUTS = {
    make_v1_files: ("4:cpu,memory:", "cgroup cgroup rw,cpu,memory"),
    make_v2_files: ("0::", "cgroup2 cgroup2 rw"),
}


def clear_limit_caches():
    proclimits.clear_cache()
    resources._get_cpu_quota.cache_clear()
    resources._get_memory_size.cache_clear()


@pytest.fixture(params=LAYOUTS)
def mock_cgroups(request, tmp_path, monkeypatch):
    """A function that creates mock cgroups, and makes the process a member of the last one.

    Its argument maps each cgroup path to its limits (CPUs, GiB), where None means no limit.
    """

    def create_cgroups(groups):
        controllers, mount = LAYOUTS[request.param]
        for path, limits in groups.items():
            (tmp_path / "tree" / path).mkdir(parents=True, exist_ok=True)
            for name, value in request.param(*limits).items():
                (tmp_path / "tree" / path / name).write_text(f"{value}\n")
        kernel_files = {
            "_PROC_SELF_CGROUP": f"{controllers}/{path}",
            "_PROC_SELF_MOUNTINFO": f"30 20 0:26 / {tmp_path}/tree rw - {mount}",
            "_PROC_MEMINFO": f"MemTotal: {MACHINE_GIB * 2**20} kB",
            "_SYS_CPU_ONLINE": f"0-{MACHINE_CPUS - 1}",
        }
        for name, line in kernel_files.items():
            (tmp_path / name).write_text(f"{line}\n")
            monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / name)
        clear_limit_caches()

    monkeypatch.setattr(resources, "get_openmp_thread_counts", lambda: (MACHINE_CPUS, MACHINE_CPUS))
    for variable in ("OMP_NUM_THREADS", "SOFTLOGIT_MEMORY_LIMIT"):
        monkeypatch.delenv(variable, raising=False)
    yield create_cgroups
    clear_limit_caches()


NO_LIMITS = None, None
HIERARCHIES = {
    "no limit": ({"user.slice": NO_LIMITS}, MACHINE_CPUS, MACHINE_GIB),
    "container": ({"": (0.5, 2)}, 1, 2),
    "service": ({"system.slice": NO_LIMITS, "system.slice/fit.service": (2.5, 10)}, 3, 10),
    "job": (
        {"job_7": (8, 40), "job_7/step_0": (None, 50), "job_7/step_0/task_0": NO_LIMITS},
        8,
        40,
    ),
    "two levels": ({"job_7": (4, 40), "job_7/step_0": (6, 5)}, 4, 5),
    "sibling job": ({"job_6": (1, 1), "job_7": (16, 20)}, 16, 20),
    "above the machine": ({"job_7": (100, 1000)}, MACHINE_CPUS, MACHINE_GIB),
}


@pytest.mark.parametrize(("groups", "n_threads", "gib"), HIERARCHIES.values(), ids=HIERARCHIES)
def test_minimum_limit_of_cgroup_and_ancestors_applies(mock_cgroups, groups, n_threads, gib):
    mock_cgroups(groups)
    build_info = sl.build_info()
    assert (build_info["n_threads"], build_info["memory_limit"]) == (
        n_threads,
        pytest.approx(0.8 * gib),
    )


def test_environment_variables_override_cgroup_limits(mock_cgroups, monkeypatch):
    mock_cgroups({"job_7": (1, 1)})
    monkeypatch.setenv("OMP_NUM_THREADS", str(MACHINE_CPUS))
    monkeypatch.setenv("SOFTLOGIT_MEMORY_LIMIT", "3")
    build_info = sl.build_info()
    assert (build_info["n_threads"], build_info["memory_limit"]) == (MACHINE_CPUS, 3)
