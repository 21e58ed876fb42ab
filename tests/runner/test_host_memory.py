import os

import pytest

from jaxllm.runner.host_memory import host_memory_bytes

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1 = "memory.limit_in_bytes"
CASES = {
    "no cgroups": (None, {}, MACHINE),
    "v2 without a limit": ("0::/", {"memory.max": "max"}, MACHINE),
    "v2 in a container": ("0::/", {"memory.max": 4096}, 4096),
    "v2 with the limit on an outer group": (
        "0::/pod/box",
        {"pod/memory.max": 4096, "pod/box/memory.max": "max", "box/memory.max": 1},
        4096,
    ),
    "v2 with a lower inner limit": ("0::/a/b", {"a/memory.max": 8, "a/b/memory.max": 4}, 4),
    "v1 without a limit": ("4:memory:/", {f"memory/{V1}": 2**63 - 4096}, MACHINE),
    "v1 under the host's name": ("5:cpu:/x\n4:memory:/docker/1f\n0::/", {f"memory/{V1}": 64}, 64),
    "v1 nested in a container": (
        "4:memory:/docker/1f/job",
        {f"memory/{V1}": 64, f"memory/job/{V1}": 32},
        32,
    ),
}


@pytest.mark.parametrize(("groups", "files", "expected"), CASES.values(), ids=CASES)
def test_the_lowest_limit_counts(tmp_path, groups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    if groups:
        contents["proc/self/cgroup"] = groups
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host_memory_bytes(tmp_path) == expected
