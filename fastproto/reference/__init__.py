"""Pure-Python oracles: plain loops over lists, short enough to check against docs/maths.md.

They share no code with the fast side, check nothing, and are very slow.
"""

from fastproto.reference.cdw import cdw_criterion, cdw_distances, cdw_error
from fastproto.reference.class_matrices import matrix_criterion, matrix_distances
from fastproto.reference.covariance import (
    gaussian_distances,
    gaussian_predict,
    micd_distances,
    micd_predict,
)
from fastproto.reference.distances import distance, furthest, nearest, pairwise_distances, within
from fastproto.reference.gower import gower_distances
from fastproto.reference.local_hull import local_hull_distances, local_hull_predict
from fastproto.reference.rules import (
    knn_predict,
    leave_one_out,
    margin,
    med_distances,
    med_predict,
    p_value,
    radius_predict,
    regress,
)
from fastproto.reference.small_models import condense, edit, k_means_round, prototype_step
from fastproto.reference.unsupervised import (
    imputed,
    k_centers,
    log_kernel_sums,
    nca_objective,
    outlier_factors,
)

__all__ = [
    "cdw_criterion",
    "cdw_distances",
    "cdw_error",
    "condense",
    "distance",
    "edit",
    "furthest",
    "gaussian_distances",
    "gaussian_predict",
    "gower_distances",
    "imputed",
    "k_centers",
    "k_means_round",
    "knn_predict",
    "leave_one_out",
    "local_hull_distances",
    "local_hull_predict",
    "log_kernel_sums",
    "margin",
    "matrix_criterion",
    "matrix_distances",
    "med_distances",
    "med_predict",
    "micd_distances",
    "micd_predict",
    "nca_objective",
    "nearest",
    "outlier_factors",
    "p_value",
    "pairwise_distances",
    "prototype_step",
    "radius_predict",
    "regress",
    "within",
]
