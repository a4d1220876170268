"""WorkerLimits from cgroups, in folders laid out as Linux lays them out."""

import psutil
import pytest

from graphwright.support import machine

VERSION_1 = "4:memory:/pods/ours\n2:cpu,cpuacct:/pods/ours\n1:name=systemd:/\n0::/\n"
VERSION_2 = "0::/pods/ours\n"


def lay_out(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}".strip() + "\n")


@pytest.mark.parametrize("group", ["pods/ours", "pods", "."], ids=["own", "parent", "container"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_limit_on_the_cgroup_or_above_it_holds(tmp_path, group, version):
    if version == 1:
        files = {f"memory/{group}/memory.limit_in_bytes": 10**8}
        files[f"cpu/{group}/cpu.cfs_quota_us"] = 50_000
        files[f"cpu/{group}/cpu.cfs_period_us"] = 100_000
    else:
        files = {f"{group}/memory.max": 10**8, f"{group}/cpu.max": "50000 100000"}
        files[f"{group}/memory.high"] = "max"
    lay_out(tmp_path, VERSION_1 if version == 1 else VERSION_2, files)
    assert (machine.memory_bytes(tmp_path), machine.core_count(tmp_path)) == (10**8, 1)


def test_without_limits_the_whole_machine_counts(tmp_path):
    whole = psutil.virtual_memory().total, machine.core_count(tmp_path)
    files = {"memory.max": "max", "cpu.max": "max 100000", "pods/other/memory.max": 10**8}
    files |= {"memory/memory.limit_in_bytes": 2**63 - 4096}
    files |= {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}
    for membership in VERSION_1, VERSION_2:
        lay_out(tmp_path, membership, files)
        assert (machine.memory_bytes(tmp_path), machine.core_count(tmp_path)) == whole
