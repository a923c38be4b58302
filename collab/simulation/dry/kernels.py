"""What one of torch's operators asks of a GPU: arithmetic, and traffic to its memory."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from collab.simulation.gpus import GPU

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# These read only the rows that they return.
_LOOK_UPS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
_FILLS = ("_like", "zero_", "fill_")  # these take a tensor, and do not read it


class Cost(NamedTuple):
    seconds: float
    flops: float
    dtype: str


def cost(
    gpu: GPU, op: Any, args: Any, kwargs: Any, result: Any, given: list[Tensor], made: list[Tensor]
) -> Cost:
    """Every operator is a kernel of its own, as in eager mode: nothing is fused."""
    name = op.overloadpacket.__name__
    dtype = str((given or made)[0].dtype) if given or made else ""
    if "empty" in name:
        return Cost(0.0, 0.0, dtype)
    if name.startswith(_ATTENTION):
        flops = _attention(name.endswith("_backward"), args, kwargs)
        return Cost(flops / (gpu.peak(dtype) * gpu.attention_efficiency), flops, dtype)
    formula = flop_registry.get(op.overloadpacket)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    read = made if name in _LOOK_UPS else () if name.endswith(_FILLS) else given
    if name == "copy_" or "out" in kwargs:
        read = [tensor for tensor in given if not any(tensor is each for each in made)]
    return Cost(gpu.seconds(flops, sum(map(_bytes, [*read, *made])), dtype), flops, dtype)


def _attention(is_backward: bool, args: Any, kwargs: Any) -> float:
    """Two products forward and four backward. A causal mask leaves half of each."""
    query, key = args[is_backward : is_backward + 2]
    at = 7 if is_backward else 4
    is_causal = args[at] if len(args) > at else kwargs.get("is_causal", False)
    product = 2 * query.numel() * key.shape[-2]
    return product * (4 if is_backward else 2) / (2 if is_causal else 1)


def _bytes(tensor: Tensor) -> int:
    """An expanded axis is read once."""
    count = 1
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= length if stride else min(length, 1)
    return count * tensor.element_size()
