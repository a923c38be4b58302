import psutil
import pytest

from collab.communication import memory

VERSION_2 = {
    "cgroup": "0::/slurm/job_7/step_0\n",
    "slurm/memory.max": "max\n",
    "slurm/memory.stat": "anon 5000\nshmem 0\n",
    "slurm/job_7/memory.max": "1000\n",
    "slurm/job_7/memory.stat": "anon 300\nfile 600\nshmem 50\n",
}
VERSION_1 = {
    "cgroup": "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/\n",
    "memory/slurm/job_7/memory.limit_in_bytes": "1000\n",
    "memory/slurm/job_7/memory.stat": "rss 1\ntotal_rss 300\ntotal_cache 600\ntotal_shmem 50\n",
}
# A container sees its own cgroup as the root, whatever its name is outside.
CONTAINER = {
    "cgroup": "4:memory:/kubepods/pod:1\n",
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.stat": "total_rss 350\n",
}


@pytest.mark.parametrize(
    ("files", "free"), [(VERSION_2, [650]), (VERSION_1, [650]), (CONTAINER, [650]), ({}, [])]
)
def test_a_limit_above_the_own_cgroup_counts_and_the_page_cache_does_not(tmp_path, files, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.free_in_cgroups(tmp_path / "cgroup", tmp_path)) == free


def test_this_machine_has_some_and_no_more_than_its_own():
    assert 0 < memory.free_on_host() <= psutil.virtual_memory().total
