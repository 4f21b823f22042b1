"""Scikit-learn's neighbours estimators and graphs, exact and faster. Change only the import.

Metrics that fastproto does not have, Python functions and precomputed distances all work, at
scikit-learn's own speed.
"""

from fastproto.classifiers.knn import KNeighborsClassifier
from fastproto.neighbors.graphs import (
    KNeighborsTransformer,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)
from fastproto.neighbors.radius_classifier import RadiusNeighborsClassifier
from fastproto.neighbors.regressors import KNeighborsRegressor, RadiusNeighborsRegressor
from fastproto.neighbors.unsupervised import NearestNeighbors

__all__ = [
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "kneighbors_graph",
    "radius_neighbors_graph",
]
