"""What to train: a model, its data and the settings that suit them. Needs no torch to describe."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from collab.cluster.shipping import Ref
from collab.compression.compressor import require_count
from collab.experiments import datasets
from collab.experiments.arguments import require_name, require_rate

DEFAULT_RATES = {"sgd": 0.1, "adam": 0.001, "lamb": 0.01}


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A model and its data, for `convergence` and `step_time`.

    `model()` makes a torch module. `data` and `held_out` are pairs `(inputs, targets)` of arrays
    or tensors; rank r trains on the r-th of equal runs of rows of `data`. `loss(outputs, targets)`
    is a mean over rows: by default cross-entropy for integer targets, else squared error.

    `batch_size` is per rank, and None is the whole shard. `optimizer` is "sgd", "adam" or a
    function of the parameters; it is given the gradients that a reducer has averaged. `lr` is one
    rate, or a rate for each of "sgd", "adam" and "lamb". With `evaluation_rows`, the loss and the
    accuracy come from a fixed sample of that many rows and not from all.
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

    def __post_init__(self) -> None:
        if not isinstance(self.model, Ref) and not callable(self.model):
            raise TypeError(f"model must be a function that makes a module, not {self.model!r:.60}")
        if not (self.loss is None or isinstance(self.loss, Ref) or callable(self.loss)):
            raise TypeError(f"loss must be a function of outputs and targets, not {self.loss!r}")
        _require_rows("data", self.data)
        if self.held_out is not None:
            _require_rows("held_out", self.held_out)
        require_count("steps", self.steps)
        for name in ("batch_size", "evaluation_rows"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if isinstance(self.optimizer, str):
            require_name("optimizer", self.optimizer, ("sgd", "adam"))
        elif not isinstance(self.optimizer, Ref) and not callable(self.optimizer):
            raise TypeError(f"optimizer must be a name or a function, not {self.optimizer!r:.60}")
        for family in self.lr if isinstance(self.lr, Mapping) else ():
            require_name("optimizer", str(family), DEFAULT_RATES)
        for family in DEFAULT_RATES:
            require_rate(self.rate(family))

    @staticmethod
    def named(name: str) -> "Workload":
        """A built-in workload, to look into or to change with `dataclasses.replace`."""
        require_name("workload", name, BUILT_IN)
        return BUILT_IN[name](name)

    def rate(self, family: str) -> float:
        """The learning rate for "sgd", "adam" or "lamb"."""
        if isinstance(self.lr, Mapping):
            return self.lr.get(family, DEFAULT_RATES[family])
        return DEFAULT_RATES[family] if self.lr is None else self.lr

    def shard(self, comm: Any) -> tuple[Any, Any]:
        """This rank's training inputs and targets, as torch tensors on its device."""
        count = len(self.data[0])
        if count < comm.size:
            raise ValueError(f"{count} rows of data cannot be shared among {comm.size} ranks")
        mine = slice(count * comm.rank // comm.size, count * (comm.rank + 1) // comm.size)
        return as_tensors(self.data, mine, comm.device)

    def __repr__(self) -> str:
        return f"<Workload: {self.name}, {self.steps} steps>"

    def __reduce__(self) -> Any:
        # Made anew on the ranks, so that what a `Ref` stood for is checked too.
        return partial(Workload, **vars(self)), ()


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


def _require_rows(name: str, pair: Any) -> None:
    if isinstance(pair, Ref):
        return
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise TypeError(f"{name} must be a pair (inputs, targets), not {type(pair).__name__}")
    if any(isinstance(part, Ref) for part in pair):
        return
    for part in pair:
        if not getattr(part, "shape", None) or hasattr(part, "iloc"):
            raise TypeError(f"{name} must hold arrays or tensors, not {type(part).__name__}")
    if len(pair[0]) != len(pair[1]) or not len(pair[0]):
        raise ValueError(f"{name} has {len(pair[0])} inputs and {len(pair[1])} targets")


def _network(kind: str, *sizes: int) -> Any:
    from collab.experiments import models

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


def check_workload(workload: Any, device: str) -> None:
    """Refuse what is neither a built-in's name, a `Workload` nor a handle to one."""
    if isinstance(workload, str):
        require_name("workload", workload, BUILT_IN)
        if workload == "gpt" and device == "cpu":
            raise ValueError(
                "'gpt' has 85 million parameters and takes several GB on each rank, so it is "
                "meant for GPUs. To run it on the CPU anyway, pass Workload.named('gpt')."
            )
    elif not isinstance(workload, Workload | Ref):
        raise TypeError(
            f"workload must be one of {', '.join(BUILT_IN)}, or a Workload(model, data), "
            f"not {workload!r:.60}"
        )
