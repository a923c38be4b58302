"""Which GPU each rank takes, and how the cluster shows it."""

import socket

import pytest

import collab
from collab.cluster.notebook import table
from collab.communication.device import hardware


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        pytest.param(["a:wxyz"] * 4, [0, 1, 2, 3], id="all see all"),
        pytest.param(["a:wx", "b:wx", "a:wx", "b:wx"], [0, 0, 1, 1], id="ranks dealt round hosts"),
        pytest.param(["a:w", "a:x", "a:y"], [0, 0, 0], id="bound to one each"),
        pytest.param(["a:wx", "a:yz", "a:wx", "a:yz"], [0, 0, 1, 1], id="bound to the closest"),
        pytest.param(["a:wx", "a:w"], [1, 0], id="one has no choice"),
        pytest.param(["a:wx"] * 5, [0, 1, 0, 1, 0], id="more ranks than GPUs"),
        pytest.param(["a:", "b:w"], [None, 0], id="none"),
    ],
)
def test_ranks_share_a_gpu_only_if_they_must(views, expected):
    assert hardware.share_out([(view[0], list(view[2:])) for view in views]) == expected


def test_ranks_bound_to_a_core_each_are_not_oversubscribed():
    bound = [("a", 1, [0]), ("a", 1, [1])]
    assert hardware.crowded_hosts([*bound, *[("b", 2, [0, 1])] * 2]) == set()
    assert hardware.crowded_hosts([*bound, *[("b", 2, [0, 1])] * 3]) == {"b"}
    assert hardware.crowded_hosts([*bound, ("a", 1, [1])]) == {"a"}


def test_the_cluster_shows_a_row_for_each_rank(cluster):
    host = socket.gethostname()
    assert [line.split(None, 3) for line in repr(cluster).splitlines()[1:]] == [
        ["rank", "host", "device", "transport"],
        *([str(rank), host, "cpu", "MPI (shared memory)"] for rank in range(4)),
    ]
    assert cluster._repr_html_().count(f">{host}</td>") == 4


def test_a_hosts_name_is_text_in_html():
    assert "&lt;b&gt;" in table.as_html("title", [("0", "<b>", "cpu", "MPI")])


def test_the_trace_includes_communicators_from_torch(cluster):
    def work(comm):
        collab.init_torch()
        comm.log.clear()
        other = collab.from_torch()
        other.log.start()
        other.allreduce(comm.xp.ones(3))
        other.log.stop()

    cluster.run(work)
    trace = cluster.trace().table
    cluster.run(lambda comm: collab.from_torch().log.clear())
    assert sorted(zip(trace["rank"], trace["op"], trace["bytes"], strict=True)) == [
        (rank, "allreduce", 24) for rank in range(4)
    ]
    assert trace["call"].nunique() == 1


@pytest.mark.gpu
def test_each_rank_takes_the_gpu_of_its_local_rank(gpu_cluster):
    count = hardware.gpu_count()
    assert len(set(hardware.usable_gpus())) == count
    assert gpu_cluster.run(lambda comm: comm.xp.ones(1).device.id) == [0, 1 % count]
    assert gpu_cluster.run(lambda comm: comm.device.partition(":")[2]) == ["0", str(1 % count)]
    assert repr(gpu_cluster).endswith("NCCL" if count > 1 else "MPI (host-staged)")
