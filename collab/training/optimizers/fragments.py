"""The parts of a model that DiLoCo synchronises together, each as one flat vector."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from collab.torch_private import foreach
from collab.training.optimizers.blocks import views
from collab.training.optimizers.channel import Channel
from collab.training.optimizers.communicating import follow, wide


class Fragment:
    """Some parameters, with their last shared weights (`anchor`) and their outer momentum.

    `turn` is its step within each period, and `met` the step of its last outer step.
    """

    def __init__(
        self,
        params: list[Tensor],
        channel: Channel,
        *,
        turn: int,
        met: int,
        momenta: Mapping[Tensor, Tensor],
    ) -> None:
        self.params, self.channel, self.turn, self.met = params, channel, turn, met
        channel.open(param.shape for param in params)
        self.anchor = self.local_weights()
        self.momentum = torch.zeros_like(self.anchor)
        for param, momentum in self.momenta():
            if param in momenta:
                momentum.copy_(momenta[param])

    def is_due(self, step: int, every: int) -> bool:
        """Whether its turn has come since it last met. So a failed meeting is tried again."""
        return (step - self.turn) // every > (self.met - self.turn) // every

    def local_weights(self) -> Tensor:
        return torch.cat([param.detach().reshape(-1).to(wide(param)) for param in self.params])

    def momenta(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.params, views(self.momentum, self.params), strict=True)

    def write(self, weights: Tensor) -> None:
        foreach.copy_(self.params, views(weights, self.params))

    def drop_anchor(self) -> None:
        for param, anchor in zip(self.params, views(self.anchor, self.params), strict=True):
            follow(anchor, param)

    def return_to_anchor(self, step: int) -> None:
        self.write(self.anchor)
        self.met = step

    def state_dict(self, step: int) -> dict[str, Any]:
        return {
            "shapes": [list(param.shape) for param in self.params],
            "met": self.met,
            "anchor": self.anchor,
            "momentum": self.momentum,
            "local_weights": self.local_weights() if self.met < step else None,
            "reducer": self.channel.reducer.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any], with_errors: bool) -> None:
        """All but the local weights, so that the model stays as it is if the rest is refused."""
        if saved["shapes"] != [list(param.shape) for param in self.params]:
            raise ValueError("the checkpoint's parameters have other shapes: it is another model's")
        if with_errors:
            self.channel.reducer.load_state_dict(saved["reducer"])
        self.met = saved["met"]
        self.anchor.copy_(saved["anchor"])
        self.momentum.copy_(saved["momentum"])


def cut(params: list[Tensor], count: int) -> list[list[Tensor]]:
    """`count` runs of whole tensors, each of which ends as near as it can to an equal share."""
    if len(params) < count:
        raise ValueError(
            f"fragments={count} needs as many trainable tensors, and there are {len(params)}"
        )
    before = [0, *accumulate(param.numel() for param in params)]
    edges = [0]
    for number in range(1, count + 1):
        choices = range(edges[-1] + 1, len(params) - (count - number) + 1)
        edges.append(min((abs(before[at] * count - before[-1] * number), at) for at in choices)[1])
    return [params[start:stop] for start, stop in pairwise(edges)]
