"""Every private name of torch that collab uses. Look here first when a new release breaks it.

Those that only the torch backend or a dry run needs are in `distributed.py` and `dispatch.py`.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim.optimizer import _foreach_supported_types as _optimizers_take
from torch.utils import _pytree
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_takes

IncompatibleKeys = _IncompatibleKeys
Operator, OperatorOverload = torch._ops.OperatorBase, torch._ops.OpOverload
UNSAFE_VIEW, TO_COPY = torch.ops.aten._unsafe_view.default, torch.ops.aten._to_copy.default
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves

#: A `with` block in which a tensor subclass acts as a plain tensor.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
#: `torch.compiler.disable`, without the seconds that importing the compiler takes.
not_compiled = torch._disable_dynamo
#: torch's DistributedDataParallel whose forward pass is running, or None.
running_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module
#: One operation on a whole list of tensors.
foreach = SimpleNamespace(
    **{
        name: getattr(torch, f"_foreach_{name}")
        for name in ("add", "add_", "addcdiv_", "copy_", "div_", "mul_", "norm", "sub", "sub_")
    }
)
#: The function by which `GradScaler` looks for an overflow.
CHECK_AND_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
#: Modules that pass a user's call on to a tensor's method.
GO_BETWEENS = ("torch._tensor", "torch._jit_internal")


def allow_foreach(parameter_type: type[Tensor], gradient_type: type[Tensor]) -> None:
    """torch handles a list of tensors in one call only if it knows their types."""
    _optimizers_take.extend([parameter_type, gradient_type])
    _clipping_takes.append(gradient_type)


def version(tensor: Tensor) -> int:
    """How often it has been written in place."""
    return tensor._version


def backward_id() -> int:
    """Of the pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running pass ends. If the pass fails, the callback is dropped."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_accumulates() -> bool:
    """Whether this pass fills `.grad`, unlike one from `torch.autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def saved_tensor_hooks() -> Any:
    """The innermost pair of hooks for saved tensors, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def dynamo() -> SimpleNamespace:
    """These take seconds to import, so only those who need them ask."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
    from torch._functorch._aot_autograd.utils import make_boxed_func
    from torch._functorch.partitioners import default_partition
    from torch._guards import TracingContext

    return SimpleNamespace(
        aot_autograd=aot_autograd,
        make_boxed_func=make_boxed_func,
        default_partition=default_partition,
        TracingContext=TracingContext,
        FailOnRecompileLimitHit=FailOnRecompileLimitHit,
        TorchDynamoException=TorchDynamoException,
    )
