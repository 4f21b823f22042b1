"""All of `sklearn.neighbors`, exact and faster. Change only the import.

Metrics that fastproto does not have, Python functions and precomputed distances all work, at
scikit-learn's own speed.
"""

from sklearn.neighbors import VALID_METRICS, VALID_METRICS_SPARSE, sort_graph_by_row_values

from fastproto.centers import k_centers
from fastproto.classifiers.knn import KNeighborsClassifier
from fastproto.neighbors.centroid import NearestCentroid
from fastproto.neighbors.graphs import (
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)
from fastproto.neighbors.imputer import KNNImputer
from fastproto.neighbors.kernel_density import KernelDensity
from fastproto.neighbors.nca import NeighborhoodComponentsAnalysis
from fastproto.neighbors.outliers import LocalOutlierFactor
from fastproto.neighbors.radius_classifier import RadiusNeighborsClassifier
from fastproto.neighbors.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
from fastproto.neighbors.trees import BallTree, KDTree
from fastproto.neighbors.unsupervised import NearestNeighbors

__all__ = [
    "VALID_METRICS",
    "VALID_METRICS_SPARSE",
    "BallTree",
    "KDTree",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "KernelDensity",
    "LocalOutlierFactor",
    "NearestCentroid",
    "NearestNeighbors",
    "NeighborhoodComponentsAnalysis",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "k_centers",
    "kneighbors_graph",
    "radius_neighbors_graph",
    "sort_graph_by_row_values",
]
