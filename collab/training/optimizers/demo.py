"""DeMo, decoupled momentum (Peng, Quesnelle and Kingma, 2024)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from collab.arguments import require_count
from collab.communication import Communicator
from collab.communication.device import device_of
from collab.compression.clock import CodecClock
from collab.training.optimizers import checkpoint, dct
from collab.training.optimizers.blocks import gradient_of
from collab.training.optimizers.communicating import CommunicatingOptimizer, follow, wide
from collab.training.optimizers.settings import require_number

_NO_GRADIENT = -1  # in place of an index


class DeMo(CommunicatingOptimizer):
    """Each rank keeps a momentum of its own, and sends only its strongest frequencies.

    A parameter is cut into tiles of at most `tile` by `tile`. Of each tile's cosine transform the
    `topk` largest coefficients leave the momentum and go to all ranks; the rest wait their turn.
    Every weight then moves by `lr` against the sign of what arrived, so the replicas stay equal.
    """

    def __init__(
        self,
        params: ParamsT,
        comm: Communicator,
        *,
        lr: float | Tensor,
        topk: int = 32,
        tile: int = 64,
        decay: float = 0.999,
        weight_decay: float = 0.0,
        max_skips: int | None = 25,
    ) -> None:
        self._clock = CodecClock(comm)
        defaults = dict(lr=lr, topk=topk, tile=tile, decay=decay, weight_decay=weight_decay)
        super().__init__(params, comm, defaults, {}, max_skips)

    def _encode(self, param: Tensor, group: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The values and indices to send, each (tiles, topk), and the momentum that is left."""
        momentum = torch.zeros_like(param, dtype=wide(param))
        momentum.add_(self.state.get(param, {}).get("momentum", 0), alpha=group["decay"])
        if (gradient := gradient_of(param)) is not None:
            momentum.add_(gradient, alpha=float(group["lr"]))
        spectrum = dct.transform(momentum, group["tile"])
        indices = spectrum.abs().topk(min(group["topk"], spectrum.shape[1]), sorted=False).indices
        values = spectrum.gather(1, indices)
        if gradient is None:  # as in torch's optimizers, it sits this step out
            return values.zero_(), indices.fill_(_NO_GRADIENT), None
        left = dct.inverse(spectrum.scatter_(1, indices, 0), param.shape, group["tile"])
        return values, indices, left

    def _decode(self, param: Tensor, tile: int, values: Tensor, indices: Tensor) -> Tensor:
        """The update, from what all ranks sent: both are (ranks, tiles, topk)."""
        tiles, places, was_sent = values.shape[1], indices.clamp(min=0), values.sign().abs()
        sums, senders = values.new_zeros(2, tiles, param.numel() // tiles)
        # One rank after the other: on a GPU, one scatter for all would add them in any order.
        for its_places, its_values, its_count in zip(places, values, was_sent, strict=True):
            sums.scatter_add_(1, its_places, its_values)
            senders.scatter_add_(1, its_places, its_count)
        return dct.inverse(sums / senders.clamp(min=1), param.shape, tile).sign()

    def _step(self, finite: bool) -> None:
        groups = {param: group for group in self.param_groups for param in group["params"]}
        if not (params := self._trained()):
            return
        self._level(params)
        device = device_of(params[0])
        with self._clock.phase("encode", device):
            values, indices, left = zip(*[self._encode(p, groups[p]) for p in params], strict=True)
        largest_tile = max(group["tile"] for group in self.param_groups) ** 2
        all_values, all_indices = self._allgather(values, indices, largest_tile, finite)
        self._count(skipped=not all_values.isfinite().all().item())
        if self._is_stuck:
            raise FloatingPointError(
                f"DeMo skipped {self._skipped_in_a_row} steps in a row after step {self.steps}, "
                "because some rank's gradient was not finite. Check the data or lower the "
                "learning rate; max_skips=None carries on."
            )
        if self._skipped_in_a_row:
            return
        received = zip(_split(all_values, values), _split(all_indices, values), strict=True)
        with self._clock.phase("decode", device):
            for param, momentum, (sent, places) in zip(params, left, received, strict=True):
                if momentum is not None:
                    self.state[param]["momentum"] = momentum
                if momentum is not None or (places != _NO_GRADIENT).any():
                    group = groups[param]
                    self._descend(param, group, self._decode(param, group["tile"], sent, places))
        self.steps += 1

    def _allgather(
        self, values: tuple[Tensor, ...], indices: tuple[Tensor, ...], below: int, finite: bool
    ) -> tuple[Tensor, Tensor]:
        """One message for the whole model. NaN in it makes all ranks skip the step."""
        floats = torch.cat([each.flatten() for each in values])
        short = torch.int16 if below <= 2**15 else torch.int32
        integers = torch.cat([each.flatten() for each in indices]).to(short)
        if not finite:
            floats.fill_(torch.nan)
        rows = self.comm.allgather(
            torch.cat([floats.view(torch.uint8), integers.view(torch.uint8)])
        )
        front, back = (
            part.flatten().clone() for part in rows.split([floats.nbytes, integers.nbytes], dim=1)
        )
        ranks = self.comm.size
        return front.view(floats.dtype).view(ranks, -1), back.view(short).view(ranks, -1).long()

    def _descend(self, param: Tensor, group: dict[str, Any], update: Tensor) -> None:
        weights, lr = param, float(group["lr"])
        if param.dtype != wide(param):  # in 16 bits, a small step would be rounded away
            weights = follow(self.state[param].setdefault("master", param.float()), param)
        if group["weight_decay"]:
            weights.mul_(1 - lr * group["weight_decay"])
        param.copy_(weights.sub_(update, alpha=lr))

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        require_number("lr", group["lr"])
        require_number("weight_decay", group["weight_decay"])
        require_number("decay", group["decay"])
        if group["decay"] > 1:
            raise ValueError(f"decay must be at most 1, not {group['decay']!r}")
        require_count("topk", group["topk"])
        require_count("tile", group["tile"])

    @property
    def codec_seconds(self) -> float:
        """All the time spent encoding and decoding so far."""
        return self._clock.seconds

    def error_norms(self) -> tuple[float, float]:
        """The Euclidean norm of the momentum that this rank has yet to send, and 0: no server."""
        momenta = (state["momentum"] for state in self.state.values() if "momentum" in state)
        return sum(float(momentum.norm()) ** 2 for momentum in momenta) ** 0.5, 0.0

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, which loads with `weights_only=True`."""
        return self._saved(super().state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """All ranks call this. The run goes on bit for bit if each loads what it saved."""
        own = self._own_part(state_dict)
        states = checkpoint.states_by_parameter(self.param_groups, state_dict)
        moment, lost = f"checkpoint of step {own['counts'][0]}", "the momentum is reset to zero"
        if not checkpoint.errors_carry_over(own, self.comm, moment, lost):
            for state in states.values():
                state.pop("momentum", None)
        with self.comm.uninterrupted():
            # torch would round the state to each parameter's dtype, so it is given the groups only.
            Optimizer.load_state_dict(self, {**state_dict, "state": {}})
            for param, state in states.items():
                self.state[param] = {name: value.to(param.device) for name, value in state.items()}
            self._load_counts(own)


def _split(rows: Tensor, like: tuple[Tensor, ...]) -> list[Tensor]:
    """(ranks, everything) as one (ranks, tiles, topk) for each parameter."""
    parts = rows.split([each.numel() for each in like], dim=1)
    return [part.unflatten(1, each.shape) for part, each in zip(parts, like, strict=True)]
