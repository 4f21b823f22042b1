"""Exact, fast distance-based search and classification."""

import importlib
from typing import TYPE_CHECKING, Any

from fastproto import metrics as metrics
from fastproto.boundaries import Hyperplane as Hyperplane
from fastproto.boundaries import Quadric as Quadric
from fastproto.centers import k_centers as k_centers
from fastproto.exceptions import SingularCovarianceWarning as SingularCovarianceWarning
from fastproto.index import PrototypeIndex as PrototypeIndex
from fastproto.pairwise import pairwise_distances as pairwise_distances
from fastproto.plans import ENGINES as ENGINES
from fastproto.plans import Plan as Plan
from fastproto.plans import record_plans as record_plans
from fastproto.plans import use_engine as use_engine
from fastproto.radius import Matches as Matches
from fastproto.radius import count_within as count_within
from fastproto.radius import within as within
from fastproto.search import Neighbors as Neighbors
from fastproto.search import furthest as furthest
from fastproto.search import nearest as nearest
from fastproto.statistics import Ellipsoid as Ellipsoid
from fastproto.statistics import equiprobability_contour as equiprobability_contour
from fastproto.statistics import gaussian_density as gaussian_density
from fastproto.statistics import orthonormal_transform as orthonormal_transform
from fastproto.statistics import rotation_matrix as rotation_matrix
from fastproto.statistics import sample_covariance as sample_covariance
from fastproto.statistics import sample_mean as sample_mean
from fastproto.statistics import whitening_matrix as whitening_matrix

if TYPE_CHECKING:
    from fastproto.calibration import CalibratedClassifier as CalibratedClassifier
    from fastproto.classifiers.cdw import CDWClassifier as CDWClassifier
    from fastproto.classifiers.gaussian import GaussianClassifier as GaussianClassifier
    from fastproto.classifiers.knn import KNeighborsClassifier as KNeighborsClassifier
    from fastproto.classifiers.local_hull import LocalHullClassifier as LocalHullClassifier
    from fastproto.classifiers.med import MEDClassifier as MEDClassifier
    from fastproto.classifiers.micd import MICDClassifier as MICDClassifier
    from fastproto.classifiers.prototype import PrototypeClassifier as PrototypeClassifier
    from fastproto.evaluation import leave_one_out as leave_one_out
    from fastproto.evaluation import leave_one_out_curve as leave_one_out_curve
    from fastproto.neighbors import BallTree as BallTree
    from fastproto.neighbors import KDTree as KDTree
    from fastproto.neighbors import KernelDensity as KernelDensity
    from fastproto.neighbors import KNeighborsRegressor as KNeighborsRegressor
    from fastproto.neighbors import KNeighborsTransformer as KNeighborsTransformer
    from fastproto.neighbors import KNNImputer as KNNImputer
    from fastproto.neighbors import LocalOutlierFactor as LocalOutlierFactor
    from fastproto.neighbors import NearestCentroid as NearestCentroid
    from fastproto.neighbors import NearestNeighbors as NearestNeighbors
    from fastproto.neighbors import NeighborhoodComponentsAnalysis as NeighborhoodComponentsAnalysis
    from fastproto.neighbors import RadiusNeighborsClassifier as RadiusNeighborsClassifier
    from fastproto.neighbors import RadiusNeighborsRegressor as RadiusNeighborsRegressor
    from fastproto.neighbors import RadiusNeighborsTransformer as RadiusNeighborsTransformer
    from fastproto.neighbors import kneighbors_graph as kneighbors_graph
    from fastproto.neighbors import radius_neighbors_graph as radius_neighbors_graph
    from fastproto.reduction import condense as condense
    from fastproto.reduction import edit as edit
    from fastproto.runtime import show_config as show_config
    from fastproto.runtime import warm_up as warm_up
    from fastproto.selection import LeaveOneOutSearch as LeaveOneOutSearch
    from fastproto.whitener import Whitener as Whitener

__version__ = "0.2.0"

# These need scikit-learn, which the functions above do without.
_LAZY = {
    "CDWClassifier": "classifiers.cdw",
    "GaussianClassifier": "classifiers.gaussian",
    "KNeighborsClassifier": "classifiers.knn",
    "LocalHullClassifier": "classifiers.local_hull",
    "MEDClassifier": "classifiers.med",
    "MICDClassifier": "classifiers.micd",
    "PrototypeClassifier": "classifiers.prototype",
    "condense": "reduction",
    "edit": "reduction",
    "CalibratedClassifier": "calibration",
    "LeaveOneOutSearch": "selection",
    "Whitener": "whitener",
    "leave_one_out": "evaluation",
    "leave_one_out_curve": "evaluation",
    "BallTree": "neighbors",
    "KDTree": "neighbors",
    "KNNImputer": "neighbors",
    "KernelDensity": "neighbors",
    "LocalOutlierFactor": "neighbors",
    "NearestCentroid": "neighbors",
    "NeighborhoodComponentsAnalysis": "neighbors",
    "KNeighborsRegressor": "neighbors",
    "KNeighborsTransformer": "neighbors",
    "NearestNeighbors": "neighbors",
    "RadiusNeighborsClassifier": "neighbors",
    "RadiusNeighborsRegressor": "neighbors",
    "RadiusNeighborsTransformer": "neighbors",
    "kneighbors_graph": "neighbors",
    "radius_neighbors_graph": "neighbors",
    "show_config": "runtime",
    "warm_up": "runtime",
}
_SUBMODULES = ("distributed", "neighbors", "plot", "reference")

__all__ = [
    *(
        name
        for name, value in globals().copy().items()
        if getattr(value, "__module__", "").startswith(__name__)
    ),
    *_LAZY,
    "ENGINES",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"fastproto.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'fastproto' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastproto.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
