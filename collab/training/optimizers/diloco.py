"""DiLoCo (Douillard et al., 2023), with local SGD and Streaming DiLoCo's fragments as settings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from collab.arguments import require_count
from collab.communication import Communicator
from collab.training.optimizers import checkpoint
from collab.training.optimizers.channel import Channel
from collab.training.optimizers.communicating import CommunicatingOptimizer
from collab.training.optimizers.fragments import Fragment, cut
from collab.training.optimizers.settings import require_number


class DiLoCo(CommunicatingOptimizer):
    """Each rank trains alone with `optimizer`, and the ranks meet after `every` steps.

    How far they have moved, on average, is then the gradient for an outer step of SGD with
    Nesterov momentum. `outer_lr=1, outer_momentum=0` just averages the weights: local SGD.

    `reducer` is a name, compressor or factory that compresses the outer step. With `fragments`,
    that many parts of the model take turns, which lowers the peak of the traffic but not its sum.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        comm: Communicator,
        *,
        every: int,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        reducer: Any = None,
        fragments: int = 1,
        max_skips: int | None = 25,
    ) -> None:
        self.optimizer = _inner(optimizer)
        self.every = require_count("every", every)
        self.fragments = require_count("fragments", fragments)
        require_number("outer_lr", outer_lr)
        require_number("outer_momentum", outer_momentum, below=1)
        self.outer_lr, self.outer_momentum = float(outer_lr), float(outer_momentum)
        agreed = {
            name: getattr(self, name)
            for name in ("every", "fragments", "outer_lr", "outer_momentum")
        }
        inner = self.optimizer
        super().__init__(inner.param_groups, comm, inner.defaults, agreed, max_skips)
        del self.param_groups, self.state  # from now on the inner optimizer's: see __getattr__
        self._spec, self._earlier_seconds, self._cell = reducer, 0.0, _cell_of(comm)
        self._parts: list[Fragment] = []
        self._adopt(self._cut(self._trained()))

    def _step(self, finite: bool) -> None:
        self._prepare()
        if finite:  # a rank skips a bad gradient by itself, as nobody else needs it
            self.optimizer.step()
        self._count(skipped=not finite)
        self.steps += 1
        self._meet([part for part in self._parts if part.is_due(self.steps, self.every)])

    def _outer_step(self, part: Fragment) -> bool:
        """`part.anchor` has the weights that all ranks shared when they last met."""
        moved = part.anchor - part.local_weights()
        if self._is_stuck:
            moved.fill_(torch.nan)  # the others hear of it in the mean
        if finite := part.channel.compress(moved):  # it is now the mean over the ranks
            part.momentum.mul_(self.outer_momentum).add_(moved)
            part.anchor.sub_(moved + self.outer_momentum * part.momentum, alpha=self.outer_lr)
        part.return_to_anchor(self.steps)
        return finite

    @property
    def in_sync(self) -> bool:
        """Whether all ranks have the same parameters now."""
        return all(part.met == self.steps for part in self._parts)

    def synchronize(self) -> None:
        """Take the outer step now, as before evaluating or saving a model. All ranks call this."""
        with torch.no_grad(), self.comm.uninterrupted():
            self._level_counts()
            self._meet([part for part in self._parts if part.met < self.steps])

    @property
    def codec_seconds(self) -> float:
        """All the time spent encoding and decoding so far."""
        return self._earlier_seconds + sum(part.channel.codec_seconds for part in self._parts)

    def error_norms(self) -> tuple[float, float]:
        """The Euclidean norms of this rank's worker and server error, over all fragments."""
        norms = torch.tensor([part.channel.error_norms() for part in self._parts]).view(-1, 2)
        worker, server = norms.norm(dim=0).tolist()
        return worker, server

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. Between two meetings it includes the rank's weights."""
        numbers = {param: number for number, param in enumerate(self._params())}
        return self._saved(
            self.optimizer.state_dict(),
            trained=[numbers[param] for part in self._parts for param in part.params],
            fragments=[part.state_dict(self.steps) for part in self._parts],
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """All ranks call this. The run goes on bit for bit if each loads what it saved."""
        own, params = self._own_part(state_dict), self._params()
        checkpoint.require_same_groups(self.param_groups, state_dict)
        parts = self._cut([params[number] for number in own["trained"]])
        moment = f"checkpoint of the outer steps at {[each['met'] for each in own['fragments']]}"
        lost = "each rank goes on from the weights in its file, with no compression errors"
        with_errors = checkpoint.errors_carry_over(own, self.comm, moment, lost)
        pairs = list(zip(parts, own["fragments"], strict=True))
        for part, saved in pairs:
            part.load_state_dict(saved, with_errors)
        with torch.no_grad(), self.comm.uninterrupted():
            inner = {key: value for key, value in state_dict.items() if key != "collab"}
            self.optimizer.load_state_dict(checkpoint.plain(inner))
            for part, saved in pairs:
                if saved["local_weights"] is not None:
                    part.write(saved["local_weights"])
            self._adopt(parts)
            self._load_counts(own)
            self._level_counts()

    def __getattr__(self, name: str) -> Any:
        # Looked up each time, since the inner optimizer replaces both when it loads a checkpoint.
        if name in ("param_groups", "state"):
            return getattr(self.optimizer, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _prepare(self) -> None:
        """Take in what has happened since the last step."""
        for part in self._parts:
            if part.met == self.steps:
                part.drop_anchor()  # again, since the user may have loaded other weights
        if self._cell is not _cell_of(self.comm):  # the last one may have been interrupted
            self._level_counts()
        trained = self._trained()
        if list(map(id, trained)) != [id(param) for part in self._parts for param in part.params]:
            self.synchronize()  # some were added, frozen or thawed
            self._adopt(self._cut(trained))

    def _level_counts(self) -> None:
        scheduled = any("initial_lr" in group for group in self.param_groups)
        self._level([], with_settings=scheduled)  # rates set by hand may differ on purpose
        self._cell = _cell_of(self.comm)

    def _meet(self, parts: list[Fragment]) -> None:
        if not parts:
            return
        self._level([part.anchor for part in parts], with_settings=False)
        if not all([self._outer_step(part) for part in parts]):
            raise FloatingPointError(
                f"at step {self.steps} of DiLoCo some rank's weights were not finite, or its "
                f"gradients had not been for max_skips={self.max_skips} steps. The ranks are back "
                "at the weights that they last shared. Check the data or lower the learning rate."
            )

    def _cut(self, params: list[torch.Tensor]) -> list[Fragment]:
        """Fragment i of n has its turn at i/n of the way through every period."""
        momenta = {param: view for part in self._parts for param, view in part.momenta()}
        return [
            Fragment(
                members,
                Channel(self.comm, self._spec),
                turn=self.every * number // self.fragments,
                met=self.steps,
                momenta=momenta,
            )
            for number, members in enumerate(cut(params, self.fragments), start=1)
        ]

    def _adopt(self, parts: list[Fragment]) -> None:
        self._earlier_seconds, self._parts = self.codec_seconds, parts


def _inner(optimizer: Any) -> Optimizer:
    if isinstance(optimizer, DiLoCo):  # `optimizer = DiLoCo(optimizer, ...)` has been run again
        return optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "the first argument is the inner optimizer, such as "
            f"torch.optim.AdamW(model.parameters()), not {optimizer!r:.60}"
        )
    if hasattr(optimizer, "comm"):
        raise ValueError(
            f"{type(optimizer).__name__} communicates at every step, which DiLoCo is there to "
            "avoid. Give it an ordinary optimizer, and compress the outer step with reducer=..."
        )
    return optimizer


def _cell_of(comm: Communicator) -> object:
    """Another object in each cell of a notebook, and always the same in a script."""
    return getattr(comm._group.matcher, "cell", None)
