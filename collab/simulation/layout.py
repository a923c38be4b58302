"""One way to split a transformer over GPUs, and the memory that it leaves on the fullest."""

from dataclasses import dataclass

from collab.simulation.models import ModelSizes

RECOMPUTE = ("none", "selective", "full")
COMPRESSIONS = ("none", "1bit", "diloco")
# Bytes for each parameter under mixed precision. Adam has a float32 copy and two moments.
WEIGHT, GRADIENT, ADAM = 2, 2, 12
# 1-bit Adam adds its error. DiLoCo adds the weights as last agreed, and the outer momentum.
COMPRESSION_STATE = {"none": 0, "1bit": 4, "diloco": 8}


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered with `tensor` innermost, then `context`, `data` and `pipeline`."""

    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    zero: int = 0  # shards over `data` and `context` together
    recompute: str = "none"
    compression: str = "none"
    micro_batch: int = 1  # sequences
    chunks: int = 1  # of layers on a pipeline stage, interleaved
    sequence_parallel: bool = True
    fused_attention: bool = True

    @property
    def gpus(self) -> int:
        return self.data * self.tensor * self.pipeline * self.context

    def tokens(self, model: ModelSizes) -> float:
        """Of one micro-batch, on one rank."""
        return self.micro_batch * model.sequence / self.context

    def stage_layers(self, model: ModelSizes) -> int:
        return -(-model.layers // self.pipeline)

    def parameters(self, model: ModelSizes) -> float:
        """Of the first stage, on one rank, before ZeRO."""
        if self.pipeline == 1:
            return model.parameters / self.tensor
        layers = self.stage_layers(model) * model.layer_parameters
        return (layers + model.embedding_parameters) / self.tensor


def state_bytes(model: ModelSizes, layout: Layout) -> float:
    """Weights, gradients and the optimizer's state. Each stage of ZeRO shards one more of them."""
    shards = layout.data * layout.context
    each = COMPRESSION_STATE[layout.compression] + sum(
        size / shards if layout.zero >= stage else size
        for stage, size in ((1, ADAM), (2, GRADIENT), (3, WEIGHT))
    )
    # While a layer runs, its gradient is whole, and so are its weights and the next layer's.
    whole = GRADIENT * (layout.zero >= 2) + 2 * WEIGHT * (layout.zero == 3)
    return each * layout.parameters(model) + whole * model.layer_parameters / layout.tensor


def activation_bytes(model: ModelSizes, layout: Layout, micro_batches: int) -> float:
    """What forward keeps for backward, at its peak (Korthikanti et al., arXiv:2205.05198)."""
    t, p = layout.tensor, layout.pipeline
    # Bytes for one token in one layer. Without sequence parallel, the norms' part is not split.
    width = model.width / (t if layout.sequence_parallel else 1)
    attention = 4 * (model.heads + model.key_heads) * model.head_size / t
    feed_forward = (6 if model.gated else 4) * model.feed_forward / t
    scores = 0 if layout.fused_attention else 5 * model.heads * model.sequence / t
    everything = 10 * width + attention + feed_forward + scores
    # Selective recomputation drops the scores, as Megatron does. Where a fused kernel never stores
    # them, it keeps only every second matrix product and attention's output, as torchtitan does.
    selective = everything - scores if scores else everything / 2
    kept = {"none": everything, "selective": selective, "full": 2 * width}
    stage = layout.stage_layers(model) * kept[layout.recompute]

    in_flight = min(micro_batches, p + (p - 1) / layout.chunks * (layout.chunks > 1))
    logits = 6 * model.vocabulary / t  # in 16 bits and in 32, on the last stage
    recomputed = everything - kept[layout.recompute]  # one layer at a time
    return layout.tokens(model) * (max(in_flight * stage, stage + logits) + recomputed)
