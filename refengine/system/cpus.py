"""How many threads can compute at once."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that this process may run on, or its container's CPU quota if less.

    Two threads of one core share its vector units, and threads beyond the quota are paused while
    the others wait for them. root: where /proc and /sys are.
    """
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1)
    topologies = (root / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in cpus)
    cores = {_read(folder / "thread_siblings_list") or folder for folder in topologies}
    return max(1, min([len(cores), *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """In CPUs: the limits of this process's control groups, and of the groups above them."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group as the top one, whatever the path says.
        group = PurePosixPath(path.lstrip("/"))
        for each in group, *group.parents:
            folder = root / "sys/fs/cgroup" / controllers / each
            version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            with suppress(ValueError):  # the files are missing, or say "max"
                quota, period = map(int, _read(folder / "cpu.max").split() or version_1)
                if quota > 0 and period > 0:
                    yield quota / period


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
