import psutil
import pytest

from collab.communication.device import cgroups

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


def quota_of_version_1(quota):
    files = {"cpu/cpu.cfs_quota_us": f"{quota}\n", "cpu/cpu.cfs_period_us": "100000\n"}
    return {"cgroup": "5:cpu,cpuacct:/docker/1\n", **files}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "free"), [(VERSION_2, [650]), (VERSION_1, [650]), (CONTAINER, [650]), ({}, [])]
)
def test_a_limit_above_the_own_cgroup_counts_and_the_page_cache_does_not(tmp_path, files, free):
    write(tmp_path, files)
    assert list(cgroups.free_bytes(tmp_path / "cgroup", tmp_path)) == free


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cgroup": "0::/pod\n", "pod/cpu.max": "max 100000\n", "cpu.max": "250000 100000\n"}, [2]),
        ({"cgroup": "0::/\n", "cpu.max": "50000 100000\n"}, [1]),
        (quota_of_version_1(400000), [4]),
        (quota_of_version_1(-1), []),
    ],
)
def test_a_cpu_quota_counts_as_whole_cores(tmp_path, files, cores):
    write(tmp_path, files)
    assert list(cgroups.cores(tmp_path / "cgroup", tmp_path)) == cores


def test_this_machine_has_some_and_no_more_than_its_own():
    assert 0 < cgroups.free_on_host() <= psutil.virtual_memory().total
