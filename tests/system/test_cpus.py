import pytest

from refengine.system.cpus import usable_cores

V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"
V1_GROUP = {"proc/self/cgroup": "4:memory:/a\n3:cpu,cpuacct:/docker/a", V1 + "period_us": "100000"}
SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 6},{cpu % 6 + 6}"
    for cpu in range(12)
}


def version_2(own, parent="max 100000"):
    limits = {"sys/fs/cgroup/pod/app/cpu.max": own, "sys/fs/cgroup/pod/cpu.max": parent}
    return {"proc/self/cgroup": "0::/pod/app"} | limits


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(12), 12),
        (SIBLINGS, range(12), 6),
        (SIBLINGS, {0, 1, 6}, 2),
        (SIBLINGS | version_2("200000 100000"), range(12), 2),
        (SIBLINGS | version_2("900000 100000"), range(12), 6),
        (version_2("max 100000"), range(12), 12),
        (version_2("max 100000", parent="250000 100000"), range(12), 3),
        (version_2("10000 100000"), range(12), 1),
        (V1_GROUP | {V1 + "quota_us": "200000"}, range(12), 2),
        (V1_GROUP | {V1 + "quota_us": "-1"}, range(12), 12),
    ],
)
def test_cores_and_quotas(tmp_path, monkeypatch, files, allowed, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
