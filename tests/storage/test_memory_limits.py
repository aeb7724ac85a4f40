import pytest

from feedline.storage.blocks import cgroup_memory_limits

V1 = "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step\n", {"job/step/memory.max": "max", "job/memory.max": 7, "other/memory.max": 1}),
        ("0::/job/step\n", {"job/step/memory.max": 7, "job/memory.max": 9, "step/memory.max": 1}),
        (V1, {"memory/slurm/job/memory.limit_in_bytes": 7, "memory/slurm/job/step/memory.limit_in_bytes": 2**63}),
        (V1, {"memory/memory.limit_in_bytes": 7}),  # a container has its own group as the top one
        (V1, {"memory/memory.limit_in_bytes": 9, "memory/step/memory.limit_in_bytes": 7}),
        (None, {"memory.max": 7}),
    ],
)
def test_the_tightest_limit_on_this_process_is_found(tmp_path, groups, files):
    contents = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert min(cgroup_memory_limits(tmp_path)) == 7
