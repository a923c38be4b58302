from .clipping import clip_grad_norm_ as clip_grad_norm_
from .context import (
    ring_attention as ring_attention,
    sequence_positions as sequence_positions,
    ulysses_attention as ulysses_attention,
)
from .expert import ExpertParallel as ExpertParallel
from .gradients.check import check_gradients as check_gradients
from .pipeline.runner import Pipeline as Pipeline
from .pipeline.schedules import Schedule as Schedule, schedule as schedule
from .pipeline.timed import TimedStage as TimedStage
from .tensor.between import ParallelDropout as ParallelDropout, SequenceParallel as SequenceParallel
from .tensor.linear import ColumnParallel as ColumnParallel, RowParallel as RowParallel
from .tensor.vocabulary import (
    VocabularyParallelEmbedding as VocabularyParallelEmbedding,
    vocabulary_parallel_cross_entropy as vocabulary_parallel_cross_entropy,
)
from .transformer.model import Transformer as Transformer
from .transformer.on_mesh import ParallelTransformer as ParallelTransformer
