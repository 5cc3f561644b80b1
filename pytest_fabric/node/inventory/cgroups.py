"""The CPU quota that cgroups put on this process, in version 2 or version 1 of their interface."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from . import sysfs


def cpu_quota(process: Path = Path("/proc/self")) -> float | None:
    """Return the quota in CPUs. It is the tightest that can be seen, since a cgroup's ancestors bind it too."""
    quotas = [quota for folder in _cpu_cgroups(process) if (quota := _quota_in(folder))]
    return min(quotas, default=None)


def _cpu_cgroups(process: Path) -> Iterator[Path]:
    """Yield the folder of the process's cgroup, and those of its ancestors up to where the hierarchy is mounted."""
    memberships = [line.split(":", 2) for line in (sysfs.read(process / "cgroup") or "").splitlines()]
    # Version 2 has one hierarchy, whose line names no controller.
    paths = {
        "cgroup" if controllers else "cgroup2": PurePosixPath(path)
        for _, controllers, path in memberships
        if not controllers or "cpu" in controllers.split(",")
    }
    for line in (sysfs.read(process / "mountinfo") or "").splitlines():
        mount, _, filesystem = line.partition(" - ")
        # A container's mount may show only a part of the hierarchy, which begins at `root`.
        root, mount_point = mount.split()[3:5]
        path = paths.get(filesystem.partition(" ")[0])
        if path and path.is_relative_to(root) and ".." not in path.parts:
            own = path.relative_to(root)
            yield from (Path(mount_point) / each for each in (own, *own.parents))


def _quota_in(folder: Path) -> float | None:
    """No limit reads `max` in version 2, and -1 in version 1."""
    quota, _, period = (sysfs.read(folder / "cpu.max") or "").partition(" ")
    if quota.isdigit() and period.isdigit():
        return int(quota) / int(period)
    allowed, each = sysfs.number(folder / "cpu.cfs_quota_us"), sysfs.number(folder / "cpu.cfs_period_us")
    return allowed / each if allowed and each else None
