"""The seconds of one training step under a layout, by where they go.

A pipeline runs at the pace of its slowest stage, so the step is that stage's micro-batches, the
bubble, and whatever data parallel cannot hide behind them.
"""

from collections.abc import Callable
from typing import NamedTuple

from collab.simulation.gpus import GPU
from collab.simulation.layout import ADAM, GRADIENT, WEIGHT, Layout
from collab.simulation.models import ModelSizes

#: `Machine.seconds`: (collective, bytes, ranks) -> seconds.
Network = Callable[[str, float, range], float]
DILOCO_STEPS = 500
# Cut into blocks for a ring, attention keeps this much of its pace (zhuzilin/ring-flash-attention).
RING_PACE = 0.9


class Passes(NamedTuple):
    """Seconds for one micro-batch in one layer."""

    forward: float = 0.0
    backward: float = 0.0
    again: float = 0.0  # recomputation


class Step:
    """`batch` sequences through `model`, split as `layout` over nodes of `gpus_per_node`."""

    def __init__(
        self,
        model: ModelSizes,
        layout: Layout,
        batch: int,
        gpu: GPU,
        gpus_per_node: int,
        network: Network,
        sync_every: int = DILOCO_STEPS,
    ) -> None:
        self.model, self.layout, self.gpu, self.network = model, layout, gpu, network
        self.gpus_per_node, self.sync_every = gpus_per_node, sync_every
        self.micro_batches = batch // (layout.data * layout.micro_batch)
        self.tokens = layout.tokens(model)
        self.activation = 2 * self.tokens * model.width  # bytes between two layers

    def seconds(self) -> dict[str, float]:
        """The parts of the step. Of communication, only what nothing hides is counted."""
        model, layout, m = self.model, self.layout, self.micro_batches
        layers = layout.stage_layers(model)
        attention = self.attention()
        layer = self.layer(attention)
        # The last stage has the output layer too, and a layer fewer if they do not divide evenly.
        both, output = layer.forward + layer.backward, self.output_layer()
        fair_share = (model.layers * both + output) / layout.pipeline
        if model.layers % layout.pipeline:
            output = max(0, output - both)
        forward = layers * layer.forward + output / 3
        backward = layers * layer.backward + 2 * output / 3
        each = {
            "compute": forward + backward,
            "recompute": layers * layer.again,
            "tensor": layers * self.tensor_parallel(),
            "context": layers * self.context_parallel(attention),
            "pipeline": self.pipeline_sends(),
        }
        parts = {name: m * seconds for name, seconds in each.items()}
        # Stages are idle while the pipeline fills and drains, and while they wait for the slowest.
        uneven = max(0, parts["compute"] - m * fair_share) if layout.pipeline > 1 else 0
        parts["bubble"] = (layout.pipeline - 1) / layout.chunks * sum(each.values()) + uneven
        parts["data"] = self.data_parallel(forward, backward + each["recompute"])
        parts["compute"] += self.optimizer() - uneven
        return parts

    def attention(self) -> Passes:
        """Scores and their weighted sum. A fused kernel skips the masked half, and stores none."""
        model, gpu = self.model, self.gpu
        scores = self.tokens * model.sequence * model.heads / self.layout.tensor
        flops = 4 * scores * model.head_size
        if self.layout.fused_attention:
            forward = flops / 2 / (gpu.flops * gpu.attention_efficiency)
            return Passes(forward, 2.5 * forward)  # backward works out the scores again
        # Each score is written, then read and written by softmax and by dropout, and read again.
        forward = gpu.seconds(flops, 4 * scores) + gpu.seconds(0, 9 * scores)
        return Passes(forward, 2 * gpu.seconds(flops, 4 * scores) + gpu.seconds(0, 11 * scores))

    def layer(self, attention: Passes) -> Passes:
        model, layout, gpu = self.model, self.layout, self.gpu
        parameters = model.layer_parameters / layout.tensor
        matmuls = gpu.seconds(2 * self.tokens * parameters, WEIGHT * parameters)
        # Bytes for a token in two norms and two residual sums, then in the activation function
        # and the reordering of heads. These kernels wait for memory, not for arithmetic.
        norms = 22 * model.width / (layout.tensor if layout.sequence_parallel else 1)
        inner = (6 if model.gated else 4) * model.feed_forward + 8 * model.heads * model.head_size
        pointwise = gpu.seconds(0, self.tokens * (norms + inner / layout.tensor))
        accumulate = gpu.seconds(0, 3 * GRADIENT * parameters)
        forward = matmuls + pointwise + attention.forward
        cheap = pointwise + matmuls / 2 if layout.fused_attention else attention.forward
        return Passes(
            forward,
            2 * matmuls + 1.5 * pointwise + attention.backward + accumulate,
            {"none": 0, "selective": cheap, "full": forward}[layout.recompute],
        )

    def output_layer(self) -> float:
        """Forward and backward, with the loss."""
        logits = self.tokens * self.model.vocabulary / self.layout.tensor
        return self.gpu.seconds(6 * logits * self.model.width) + self.gpu.seconds(0, 20 * logits)

    def optimizer(self) -> float:
        layout = self.layout
        shards = layout.data * layout.context if layout.zero else 1
        traffic = 2 * ADAM + GRADIENT + WEIGHT
        return self.gpu.seconds(0, traffic * layout.parameters(self.model) / shards)

    def tensor_parallel(self) -> float:
        """Two sums in each pass through a layer. The next matrix product waits for each."""
        ranks = self.group(self.layout.tensor, 1)
        halves = (
            ("allgather", "reduce_scatter") if self.layout.sequence_parallel else ("allreduce",)
        )
        passes = 3 if self.layout.recompute == "full" else 2
        return 2 * passes * sum(self.network(name, self.activation, ranks) for name in halves)

    def context_parallel(self, attention: Passes) -> float:
        """Keys and values go round the ring while attention runs, and their gradients follow."""
        model, layout, c = self.model, self.layout, self.layout.context
        if c == 1:
            return 0.0
        ranks = self.group(c, layout.tensor)
        block = 4 * self.tokens * model.key_heads * model.head_size / layout.tensor
        send, gradient = (self.network("sendrecv", size, ranks) for size in (block, 2 * block))
        forward = (c - 1) * max(0, send - attention.forward / c)
        backward = (c - 1) * max(0, send + gradient - attention.backward / c) + gradient
        lost = 1 / RING_PACE - 1
        forward, backward = forward + lost * attention.forward, backward + lost * attention.backward
        return (2 if layout.recompute == "full" else 1) * forward + backward

    def pipeline_sends(self) -> float:
        """Each chunk passes an activation on and a gradient back, a slice from each tensor rank."""
        layout, node = self.layout, self.gpus_per_node
        if layout.pipeline == 1:
            return 0.0
        ends = range(node - 1, node + 1) if layout.gpus > node else range(2)
        seconds = self.network("send", self.activation / layout.tensor, ends)
        if not layout.sequence_parallel:
            seconds += self.network("allgather", self.activation, self.group(layout.tensor, 1))
        return 2 * layout.chunks * seconds

    def data_parallel(self, forward: float, backward: float) -> float:
        """A layer's gradients or weights travel while other layers run, in one micro-batch."""
        layout, m = self.layout, self.micro_batches
        ranks = self.group(layout.data * layout.context, layout.tensor)
        parameters = layout.parameters(self.model)
        if layout.compression == "diloco":
            return self.network("allreduce", 4 * parameters, ranks) / self.sync_every
        if layout.compression == "1bit":  # it sends the momentum, which backward must finish first
            signs = sum(
                self.network(name, parameters / 8, ranks) for name in ("alltoall", "allgather")
            )
            return signs + self.gpu.seconds(0, (16 + 8 / layout.data) * parameters)

        buckets = layout.stage_layers(self.model)

        def exposed(hidden_by: float, *names: str) -> float:
            bucket = sum(self.network(name, WEIGHT * parameters / buckets, ranks) for name in names)
            return max(buckets * bucket - hidden_by * (1 - 1 / buckets), bucket)

        if layout.zero == 0:
            return exposed(backward, "allreduce")
        if layout.zero == 3:
            return m * (
                exposed(forward, "allgather") + exposed(backward, "allgather", "reduce_scatter")
            )
        scatters = m if layout.zero == 2 else 1  # with no whole gradient, none can accumulate
        return scatters * exposed(backward, "reduce_scatter") + exposed(forward, "allgather")

    def group(self, size: int, stride: int) -> range:
        """The ranks of one group along an axis. If any group spans two nodes, this one does."""
        span, node = size * stride, self.gpus_per_node
        first = (node - 1) // span * span if self.layout.gpus > node else 0
        return range(first, first + span, stride)
