"""Data parallelism with buckets and overlap. The full version is `training.DataParallel`."""

from torch import Tensor, nn

from collab.communication import Communicator, Handle


class Buckets:
    """Averages a model's gradients over the ranks while the backward pass is still running.

    A bucket is sent once it holds `capacity` bytes. Call `finish()` after every `backward()`.
    """

    def __init__(self, model: nn.Module, comm: Communicator, capacity: int) -> None:
        self.comm, self.capacity = comm, capacity
        self.filling: list[Tensor] = []
        self.under_way: list[tuple[list[Tensor], Handle]] = []
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda param: self.add(param.grad))

    def add(self, gradient: Tensor) -> None:
        self.filling.append(gradient)
        if sum(member.nbytes for member in self.filling) >= self.capacity:
            self.send()

    def send(self) -> None:
        bucket = nn.utils.parameters_to_vector(self.filling)  # a flat copy
        handle = self.comm.allreduce(bucket, "mean", async_op=True)  # backward goes on meanwhile
        self.under_way.append((self.filling, handle))
        self.filling = []

    def finish(self) -> None:
        """Send what is left, wait for every bucket, and copy the means into the gradients."""
        if self.filling:
            self.send()
        for gradients, handle in self.under_way:
            means = handle.wait().split([gradient.numel() for gradient in gradients])
            for gradient, mean in zip(gradients, means, strict=True):
                gradient.copy_(mean.view_as(gradient))
        self.under_way = []
