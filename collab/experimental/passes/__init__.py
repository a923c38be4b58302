"""Each pass rewrites one FX graph in place. They are listed in the order in which they run."""

from collab.experimental.passes.free import free_activations
from collab.experimental.passes.gather import gather_parameters
from collab.experimental.passes.keep import choose_kept, keep_gathered
from collab.experimental.passes.prefetch import prefetch
from collab.experimental.passes.reduce import reduce_gradients
from collab.experimental.passes.views import recompute_views

__all__ = [  # noqa: RUF022
    "recompute_views",
    "reduce_gradients",
    "gather_parameters",
    "choose_kept",
    "keep_gathered",
    "prefetch",
    "free_activations",
]
