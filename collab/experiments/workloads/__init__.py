"""What to train: a model, its data and the settings that suit them. Needs no torch to describe."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from collab.arguments import require_count, require_name
from collab.cluster.shipping import Ref
from collab.communication import Communicator
from collab.experiments.arguments import require_rate
from collab.experiments.workloads import datasets

DEFAULT_RATES = {"sgd": 0.1, "adam": 0.001, "adamw": 0.001, "lamb": 0.01, "demo": 0.001}
# Whose entry of `lr` an optimizer takes if it has none. DeMo steps by a sign, about as far as Adam.
_NEXT_OF_KIN = {"adam": ("adamw",), "adamw": ("adam",), "demo": ("adam", "adamw")}
_FORMS = "a pair (inputs, targets), a Dataset, or a function that makes a DataLoader"


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A model and its data, for `convergence` and `step_time`.

    `model()` makes a torch module. `data`, and the validation set `held_out`, are each a pair
    `(inputs, targets)` of arrays, a Dataset whose rows `collate` joins, or a function that makes a
    DataLoader and may take `comm`. A batch is `(inputs, targets)`, or a dict of keywords.

    The loss is `loss(outputs, targets)`, where a dict batch is its own targets; or else the `.loss`
    of the outputs; or else cross-entropy for integer targets, and squared error for others.

    `batch_size` is per rank, and a step averages `accumulate` batches. `optimizer` is "sgd",
    "adam", "adamw" or a function of the parameters. `lr` is one rate, or a dict by optimizer.
    `schedule` is "constant", "linear" or "cosine", after `schedule_warmup` steps up from zero; or a
    function from the optimizer to a scheduler. `clip` limits the gradient's norm. With
    `evaluation_rows`, the loss and the accuracy come from a fixed sample of that many rows.
    """

    model: Any
    data: Any
    _: KW_ONLY
    held_out: Any = None
    loss: Any = None
    batch_size: int | None = 32
    steps: int = 300
    optimizer: Any = "sgd"
    lr: float | Mapping[str, float] | None = None
    evaluation_rows: int | None = None
    name: str = "your model"
    collate: Any = None
    weight_decay: float | None = None
    schedule: Any = None
    schedule_warmup: int = 0
    clip: float | None = None
    accumulate: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.model, Ref) and not callable(self.model):
            raise TypeError(f"model must be a function that makes a module, not {self.model!r:.60}")
        if not (self.loss is None or isinstance(self.loss, Ref) or callable(self.loss)):
            raise TypeError(f"loss must be a function of outputs and targets, not {self.loss!r}")
        if not (self.collate is None or isinstance(self.collate, Ref) or callable(self.collate)):
            raise TypeError(f"collate must be a function of a list of rows, not {self.collate!r}")
        _require_data("data", self.data)
        if self.held_out is not None:
            _require_data("held_out", self.held_out)
        if self.collate is not None and is_pair(self.data):
            raise ValueError("collate joins the rows of a Dataset, and data is a pair of arrays")
        for name in ("steps", "accumulate"):
            require_count(name, getattr(self, name))
        for name in ("batch_size", "evaluation_rows"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        self._check_optimizer()

    def _check_optimizer(self) -> None:
        if isinstance(self.optimizer, str):
            require_name("optimizer", self.optimizer, ("sgd", "adam", "adamw"))
        elif not isinstance(self.optimizer, Ref) and not callable(self.optimizer):
            raise TypeError(f"optimizer must be a name or a function, not {self.optimizer!r:.60}")
        elif self.weight_decay is not None:
            raise ValueError("your optimizer function sets the weight decay, so give it there")
        for name in self.lr if isinstance(self.lr, Mapping) else ():
            require_name("optimizer", str(name), DEFAULT_RATES)
        for name in DEFAULT_RATES:
            require_rate(self.rate(name))
        if not (isinstance(self.decay, Real) and 0 <= self.decay < math.inf):
            raise ValueError(f"weight_decay must be a number from 0 up, not {self.decay!r}")
        if self.clip is not None and not (isinstance(self.clip, Real) and float(self.clip) > 0):
            raise ValueError(f"clip must be a norm above zero, or None, not {self.clip!r}")
        require_count("schedule_warmup", self.schedule_warmup, 0)
        if isinstance(self.schedule, str):
            require_name("schedule", self.schedule, ("constant", "linear", "cosine"))
        elif self.schedule_warmup:
            raise ValueError('schedule_warmup needs schedule="constant", "linear" or "cosine"')
        elif not (
            self.schedule is None or isinstance(self.schedule, Ref) or callable(self.schedule)
        ):
            raise TypeError(
                "schedule must be a name, or a function from the optimizer to a scheduler, not "
                f"{self.schedule!r:.60}"
            )

    @staticmethod
    def named(name: str) -> "Workload":
        """A built-in workload, to look into or to change with `dataclasses.replace`."""
        require_name("workload", name, BUILT_IN)
        return BUILT_IN[name](name)

    def given_rate(self, family: str) -> float | None:
        """What `lr` says for "sgd", "adam", "lamb" or "demo", if anything."""
        if not isinstance(self.lr, Mapping):
            return self.lr
        names = (family, *_NEXT_OF_KIN.get(family, ()))
        return next((self.lr[name] for name in names if name in self.lr), None)

    def rate(self, family: str) -> float:
        """The learning rate for "sgd", "adam", "lamb" or "demo"."""
        given = self.given_rate(family)
        return DEFAULT_RATES[family] if given is None else given

    @property
    def decay(self) -> float:
        """The weight decay, always decoupled. By default only AdamW has one, as in torch."""
        if self.weight_decay is None:
            return 0.01 if self.optimizer == "adamw" else 0.0
        return self.weight_decay

    def shard(self, comm: Communicator) -> tuple[Any, Any]:
        """This rank's training inputs and targets, as torch tensors on its device."""
        if not is_pair(self.data):
            raise TypeError(
                "only a pair of arrays has shards, and this data is a Dataset or loader"
            )
        return shard_of(self.data, comm)

    def __repr__(self) -> str:
        return f"<Workload: {self.name}, {self.steps} steps>"

    def __reduce__(self) -> Any:
        # Made anew on the ranks, so that what a `Ref` stood for is checked too.
        return partial(Workload, **vars(self)), ()


def is_pair(data: Any) -> bool:
    """Whether this is meant as `(inputs, targets)`, and not as a list of rows."""
    is_two = isinstance(data, tuple | list) and len(data) == 2
    return is_two and not isinstance(data[0], Mapping | tuple)


def shard_of(pair: Any, comm: Communicator) -> tuple[Any, Any]:
    count = len(pair[0])
    if count < comm.size:
        raise ValueError(f"{count} rows of data cannot be shared among {comm.size} ranks")
    mine = slice(count * comm.rank // comm.size, count * (comm.rank + 1) // comm.size)
    return as_tensors(pair, mine, comm.device)


def as_tensors(pair: Any, rows: slice, device: str) -> tuple[Any, Any]:
    """Copies of these rows: int64 for integer targets, and torch's default for NumPy's float64."""
    import torch

    def convert(array: Any) -> Any:
        if isinstance(array, torch.Tensor):
            return array[rows].detach().to(device, copy=True)
        tensor = torch.as_tensor(array[rows].copy(), device=device)
        return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor

    inputs, targets = map(convert, pair)
    return inputs, targets if targets.is_floating_point() else targets.long()


def _require_data(name: str, data: Any) -> None:
    if is_pair(data):
        _require_pair(name, data)
    elif isinstance(data, Mapping):
        lengths = {key: len(rows) if isinstance(rows, Sized) else 0 for key, rows in data.items()}
        if len(set(lengths.values())) != 1 or not all(lengths.values()):
            raise ValueError(f"{name} is a dict, so it needs columns of one length, not {lengths}")
    elif isinstance(data, Iterator):
        raise TypeError(f"{name} can be read only once: pass a function that makes it")
    elif not isinstance(data, Ref):
        has_rows = isinstance(data, Sized) and hasattr(data, "__getitem__")
        is_one_array = hasattr(data, "dtype") or hasattr(data, "iloc")
        is_source = has_rows or isinstance(data, Iterable) or callable(data)
        if is_one_array or isinstance(data, str | bytes | tuple) or not is_source:
            raise TypeError(f"{name} must be {_FORMS}, not {type(data).__name__}")
        if has_rows and not len(data):
            raise ValueError(f"{name} has no rows")


def _require_pair(name: str, pair: Any) -> None:
    if any(isinstance(part, Ref) for part in pair):
        return
    for part in pair:
        if not getattr(part, "shape", None) or hasattr(part, "iloc"):
            raise TypeError(f"{name} must hold arrays or tensors, not {type(part).__name__}")
    if len(pair[0]) != len(pair[1]) or not len(pair[0]):
        raise ValueError(f"{name} has {len(pair[0])} inputs and {len(pair[1])} targets")


def _network(kind: str, *sizes: int) -> Any:
    from collab.experiments.workloads import models

    return getattr(models, kind)(*sizes)


def _digits(name: str, by_label: bool, hidden: tuple[int, ...], **settings: Any) -> Workload:
    train, held_out = datasets.digits(by_label)
    model = partial(_network, "mlp", 64, *hidden, 10)
    return Workload(model, train, held_out=held_out, name=name, **settings)


def _least_squares(name: str) -> Workload:
    data = datasets.least_squares()
    model = partial(_network, "mlp", data[0].shape[1], 1)
    rates = {"sgd": 0.05, "adam": 0.01}
    return Workload(model, data, batch_size=None, lr=rates, name=name)


def _characters(name: str, context: int, shape: tuple[int, ...], **settings: Any) -> Workload:
    train, held_out = datasets.characters(context)
    model = partial(_network, "transformer", datasets.ALPHABET, context, *shape)
    return Workload(
        model, train, held_out=held_out, batch_size=8, optimizer="adam", name=name, **settings
    )


_small_mlp = partial(_digits, hidden=(64,), steps=600, lr={"adam": 0.003})
BUILT_IN: dict[str, Callable[[str], Workload]] = {
    "digits": partial(_small_mlp, by_label=True),
    "digits-shuffled": partial(_small_mlp, by_label=False),
    "least-squares": _least_squares,
    "characters": partial(
        _characters, context=32, shape=(32, 2, 1), lr={"adam": 0.01}, evaluation_rows=256
    ),
    "wide-mlp": partial(
        _digits, by_label=False, hidden=(2048, 2048), batch_size=8, steps=60, evaluation_rows=256
    ),
    "gpt": partial(
        _characters, context=256, shape=(768, 12, 12), lr={"adam": 3e-4}, evaluation_rows=64
    ),
}


def for_buckets() -> Workload:
    """Many equal layers, so that gradients appear at an even pace. Each just fits in 128 KiB."""
    model = partial(_network, "mlp", 64, *[180] * 32, 10)
    return Workload(model, datasets.digits(False)[0], batch_size=1024, name="a deep MLP")


def for_memory(ranks: int, width: int = 512, layers: int = 16) -> Workload:
    """Many equal layers and a small batch, so that the model's state is nearly all there is."""
    inputs, targets = np.random.default_rng(0).standard_normal((2, 8 * ranks, width))
    model = partial(_network, "mlp", *[width] * (layers + 1))
    return Workload(model, (inputs, targets), batch_size=8, name=f"an MLP of {layers} layers")
