"""The load of a mixture's ranks: read from real ranks, summed up, drawn, saved and loaded."""

import matplotlib.pyplot as plt
import pytest
import torch
from torch import nn

import collab
from collab.cluster.shipping import namespace
from collab.experiments import expert_load
from collab.parallel import ExpertParallel


def route(comm, choices, **options):
    """On ranks 3 and 1 alone, in that order. Each has a token for each of `choices`."""
    layer = None
    if (pair := comm.subgroup([3, 1])) is not None:
        experts = [nn.Linear(4, 4) for _ in range(4)]
        layer = ExpertParallel(nn.Identity(), experts, pair, top_k=1, **options)
        layer(torch.eye(4)[torch.tensor(choices, dtype=torch.long)])
    namespace()["mixture"] = layer


def test_the_load_is_counted_drawn_and_saved(cluster, tmp_path):
    choices = [0, 0, 0, 0, 0, 1, 1, 3]
    cluster.run(route, choices)
    free = expert_load(cluster, "mixture").labelled("$free$")
    cluster.run(route, choices, capacity_factor=1)
    capped = expert_load(cluster, "mixture").labelled("capped")
    assert capped.table.to_numpy().tolist() == [
        [1, 2, 0, 0],
        [1, 3, 2, 0],
        [3, 0, 4, 6],
        [3, 1, 4, 0],
    ]

    both = collab.load((free + capped).save(tmp_path / "load.json"))
    assert both.summary().to_numpy().tolist() == [[3, 1.75, 1, 0], [3, 1.6, 1, 6 / 16]]
    ax = both.plot()
    heights = [[bar.get_height() for bar in bars] for bars in ax.containers]
    assert heights == [[0, 2, 10, 4], [0, 0], [0, 2, 4, 4], [0, 6]]
    assert [bar.get_y() for bar in ax.containers[0]] == [0, 0, 0, 10]
    assert ax.get_legend().get_texts()[0].get_text() == r"\$free\$"
    plt.close(ax.figure)
    assert "Rank 3 computes 1.60 times the mean number of tokens, and 38%" in capped.caption()


def test_what_has_no_load_is_refused(cluster):
    cluster.run(route, [])
    for name, error, words in [
        ("mixture", ValueError, "run a forward pass first"),
        ("comm", TypeError, "an ExpertParallel, not a Communicator"),
        ("no_such_layer", NameError, "no_such_layer"),
        (nn.Identity(), TypeError, "a name on the ranks"),
    ]:
        with pytest.raises(error, match=words):
            expert_load(cluster, name)
    rows = [{"rank": 0, "expert": 0, "tokens": "many", "dropped": 0}]
    with pytest.raises(ValueError, match="numbers from 0 up"):
        collab.Result(rows, {"kind": "expert_load"}).summary()
