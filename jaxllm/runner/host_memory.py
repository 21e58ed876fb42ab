"""How much main memory this process may use."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def host_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or a container's limit if that is lower.

    `root` is the folder that holds `proc` and `sys`.
    """
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (_read(path).strip() for path in _limit_files(root))
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def _limit_files(root: Path) -> Iterator[Path]:
    """The files that may hold a memory limit for this process's cgroup or one around it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # cgroup v1
            mount, file = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # A container may see its own group mounted as the top one, while the name still starts at
        # the host's top. The longest ending of the name that exists is this process's group.
        parts = PurePosixPath(name).parts[1:]
        while parts and not mount.joinpath(*parts).is_dir():
            parts = parts[1:]
        for depth in range(len(parts) + 1):
            yield mount.joinpath(*parts[:depth], file)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
