import json
from xml.etree import ElementTree

import numpy as np
import pytest

from collab.communication import mesh_drawing
from collab.errors import RankError


def test_each_axis_joins_the_ranks_that_differ_only_along_it(cluster):
    def work(comm):
        mesh = comm.mesh(dp=-1, cp=1, tp=2)
        members = [
            mesh[axes].allgather(np.array(comm.rank)).tolist()
            for axes in ("dp", "cp", "tp", ("dp", "tp"), ("tp", "dp"), ())
        ]
        places = {axis: mesh[axis].rank for axis in mesh}
        mesh.close()
        return mesh.shape, mesh.coordinates, places, members, "tp" in mesh, "pp" in mesh

    for rank, found in enumerate(cluster.run(work)):
        place = {"dp": rank // 2, "cp": 0, "tp": rank % 2}
        members = [[rank % 2, rank % 2 + 2], [rank], [rank & 2, rank | 1], [0, 1, 2, 3]]
        members += [[0, 2, 1, 3], [rank]]
        assert found == ({"dp": 2, "cp": 1, "tp": 2}, place, place, members, True, False)


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({}, r"at least one axis, as in comm.mesh\(dp=4\)"),
        ({"dp": 2, "tp": 3}, "dp=2, tp=3 needs 6 ranks, and there are 4"),
        ({"dp": -1, "tp": 3}, "3 does not divide the 4 ranks"),
        ({"dp": -1, "tp": -1}, "only one axis can be -1, not dp and tp"),
        ({"dp": -2, "tp": -2}, "dp must be a whole number from 1 up, not -2"),
        ({"dp": 0, "tp": -1}, "dp must be a whole number from 1 up, not 0"),
        ({"dp": 4.0}, "dp must be an integer, not 4.0"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_the_numbers(cluster, axes, words):
    with pytest.raises(RankError, match=words):
        cluster.run(lambda comm: comm.mesh(**axes))


@pytest.mark.parametrize("asked", ["pp", 0, ("dp", "pp"), ("tp", "tp")])
def test_an_axis_that_is_not_there_is_refused(cluster, asked):
    with pytest.raises(RankError, match="has the axes dp, tp"):
        cluster.run(lambda comm: comm.mesh(dp=2, tp=2)[asked])


def test_ranks_that_ask_for_different_meshes_are_told(cluster):
    with pytest.raises(RankError, match=r"(?s)MismatchError.*tp=2, dp=2"):
        cluster.run(lambda comm: comm.mesh(dp=2, tp=2) if comm.rank else comm.mesh(tp=2, dp=2))


def words_in(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text") if node.text]


def test_a_mesh_draws_itself_alike_on_the_ranks_and_in_the_notebook(cluster):
    def work(comm):
        mesh = comm.mesh(dp=2, tp=2)
        return mesh, mesh._repr_svg_(), repr(mesh)

    meshes, pictures, texts = zip(*cluster.run(work), strict=True)
    assert set(pictures) == {meshes[3]._repr_svg_()}
    assert set(texts) == {"<Mesh of 4 ranks: dp=2, tp=2>"}
    assert {"dp: [0, 2] [1, 3]", "tp: [0, 1] [2, 3]"} <= set(words_in(pictures[0]))
    boxes = " ".join(words_in(meshes[0].draw(ranks_per_node=2).data))
    assert "0 node 0 1 node 0 dp 1 2 node 1 3 node 1" in boxes


@pytest.mark.parametrize("shape", [{"<a & b>": 3}, {"pp": 2, "dp": 3, "cp": 2, "tp": 4}])
def test_every_rank_is_drawn_once(shape):
    words = words_in(mesh_drawing.svg(shape))
    assert [int(w) for w in words if w.isdigit()] == list(range(np.prod(list(shape.values()))))
    assert f"{list(shape)[-1]} 0" in words


def test_the_views_of_a_trace_name_the_axis_and_keep_its_groups_apart(cluster, tmp_path):
    import matplotlib.pyplot as plt

    def work(comm):
        mesh = comm.mesh(dp=2, tp=2)
        inner = mesh["dp"].subgroup([0, 1], "buckets")
        comm.log.clear()
        comm.log.start()
        for along in (mesh["tp"], mesh["tp"], mesh["tp"], inner, comm):
            along.allreduce(np.ones(1000))
        comm.log.stop()

    cluster.run(work)
    trace = cluster.trace()
    cluster.run(lambda comm: comm.log.clear())
    summary = trace.summary().set_index("mesh_axis")
    assert summary["count"].to_dict() == {"": 1, "dp": 2, "tp": 6}
    groups = summary["total_ms"] / summary["ms_per_rank"]
    assert groups.to_dict() == pytest.approx({"": 1, "dp": 2, "tp": 2})
    assert trace.stragglers()["calls"].tolist() == [5] * 4
    assert trace.where(mesh_axis="tp").traffic().to_numpy()[0].tolist() == [0, 24_000, 0, 0]
    names = {"allreduce", "allreduce on dp", "allreduce on tp"}
    legend = trace.plot().get_legend()
    plt.close("all")
    keys = dict(zip((text.get_text() for text in legend.texts), legend.legend_handles, strict=True))
    assert len({keys[name].get_facecolor() for name in names}) == 3
    slices = json.loads(trace.to_perfetto(tmp_path / "t.json").read_text())["traceEvents"]
    assert {each["name"] for each in slices if each.get("cat") == "call"} == names
