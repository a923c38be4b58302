"""Reading from the ranks how a mixture of experts has routed its tokens."""

from __future__ import annotations

from typing import Any

import collab
from collab.communication import Communicator
from collab.experiments.arguments import require_cluster
from collab.experiments.sweeps.sweep import refusing


def expert_load(cluster: collab.Cluster, layer: str) -> collab.Result:
    """The tokens that each rank's experts got in the last forward pass of an `ExpertParallel`.

    `layer` is its name on the ranks, such as "model.mixture". It may be None on some of them.
    """
    require_cluster(cluster)
    if not isinstance(layer, str):
        raise TypeError(f'layer is a name on the ranks, such as "layer", not {layer!r:.60}')
    with refusing(NameError, AttributeError, TypeError):
        rows = [row for rows in cluster.run(_rows, cluster.ref(layer)) for row in rows]
    if not any(row["tokens"] for row in rows):
        raise ValueError(f"{layer} has routed no tokens: run a forward pass first")
    return collab.Result(rows, {"kind": "expert_load", "environment": cluster.environment})


def _rows(comm: Communicator, layer: Any) -> list[dict[str, int]]:
    from collab.parallel import ExpertParallel  # only the ranks load torch

    if layer is None:
        return []
    if not isinstance(layer, ExpertParallel):
        raise TypeError(f"layer must name an ExpertParallel, not a {type(layer).__name__}")
    tokens, dropped = layer.sent.sum(0).tolist(), (layer.wanted - layer.sent).sum(0).tolist()
    return [
        {"rank": comm.rank, "expert": expert, "tokens": tokens[expert], "dropped": dropped[expert]}
        for expert in range(layer.first, layer.first + len(layer.experts))
    ]
