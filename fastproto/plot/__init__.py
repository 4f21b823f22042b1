"""Pictures of classifiers and results. Each draws on `ax`, or on new axes, and returns them."""

try:
    import matplotlib.pyplot  # noqa: F401
except ImportError as error:
    raise ImportError(
        "fastproto.plot needs Matplotlib: install it, or the extra fastproto-classify[plot]."
    ) from error

from fastproto.plot._models import class_weights, prototypes, training_history
from fastproto.plot._plane import decision_regions, whitening
from fastproto.plot._results import confusion, loo_curve, reliability, search_scores

__all__ = [
    "class_weights",
    "confusion",
    "decision_regions",
    "loo_curve",
    "prototypes",
    "reliability",
    "search_scores",
    "training_history",
    "whitening",
]
