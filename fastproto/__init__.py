"""Exact, fast distance-based search and classification."""

import importlib
from typing import TYPE_CHECKING, Any

from fastproto.pairwise import pairwise_distances
from fastproto.search import Neighbors, PrototypeIndex, furthest, nearest

if TYPE_CHECKING:
    from fastproto.classifiers.knn import KNeighborsClassifier
    from fastproto.classifiers.med import MEDClassifier
    from fastproto.evaluation import leave_one_out, leave_one_out_curve

__version__ = "0.1.0"

# These import scikit-learn, which the functions above do without.
_LAZY = {
    "KNeighborsClassifier": "classifiers.knn",
    "MEDClassifier": "classifiers.med",
    "leave_one_out": "evaluation",
    "leave_one_out_curve": "evaluation",
}

__all__ = [
    "KNeighborsClassifier",
    "MEDClassifier",
    "Neighbors",
    "PrototypeIndex",
    "furthest",
    "leave_one_out",
    "leave_one_out_curve",
    "nearest",
    "pairwise_distances",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'fastproto' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastproto.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
