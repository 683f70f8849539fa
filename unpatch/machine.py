"""How much of this machine the process may use, which a container or a scheduler may limit."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from unpatch.errors import UnpatchError

OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_linux() -> None:
    if sys.platform != "linux":
        system = {"darwin": "macOS", "win32": "Windows"}.get(sys.platform, sys.platform)
        raise UnpatchError(
            f"unpatch simulates on Linux only, and this is {system}. "
            "Use a Linux machine, a Linux container or WSL 2."
        )


def cores() -> int:
    """Returns the number of cores that the process may use."""
    limits = [os.process_cpu_count() or 1, *_slurm("CPUS_ON_NODE")]
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:  # without a quota there is only the period
            limits.append(quota[0] // quota[1])
    return max(1, min(limits))


def memory() -> int:
    """Returns the bytes that are free now, within the process's limits."""
    import psutil

    # SLURM counts in mebibytes, and its 0 means the whole node.
    granted = _slurm("MEM_PER_NODE") + [each * cores() for each in _slurm("MEM_PER_CPU")]
    limits = [psutil.virtual_memory().available, *(size * 2**20 for size in granted if size)]
    for group in _cgroups("memory"):
        limits += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the process's cgroup and those above it, in version 1 or 2. Each may set a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            innermost = Path(path.lstrip("/"))
            yield from (
                CGROUP_ROOT / controllers / group for group in (innermost, *innermost.parents)
            )


def _numbers(*files: Path) -> list[int]:
    """Reads the whole numbers in these files, without "max" and -1, which mean no limit."""
    words = (
        word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()
    )
    return [int(word) for word in words if word.isdecimal()]


def _slurm(name: str) -> list[int]:
    """Reads a limit of the SLURM job, which is kept to even where SLURM does not enforce it."""
    value = os.environ.get(f"SLURM_{name}", "")
    return [int(value)] if value.isdecimal() else []
