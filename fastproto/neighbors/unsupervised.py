"""Nearest and radius search, as a scikit-learn estimator."""

from typing import Any, Self

from numpy.typing import ArrayLike

from fastproto._estimators.neighbors.model import stands_in_for_scikit_learn
from fastproto._estimators.neighbors.searches import NearestSearches, RadiusSearches
from fastproto._jit import default_float_errors

__all__ = ["NearestNeighbors"]


@stands_in_for_scikit_learn
class NearestNeighbors(NearestSearches, RadiusSearches):
    """Exact search for the k nearest rows, or for those within a radius.

    It stands in for scikit-learn's class of the same name.

    Parameters
    ----------
    n_neighbors : int, default=5
    radius : float, default=1.0
    algorithm : {"auto", "brute", "kd_tree", "ball_tree"}, default="auto"
        Accepted for compatibility. It changes no search.
    leaf_size : int, default=30
        Likewise.
    metric : str or callable, default="minkowski"
        Any name that `fastproto.nearest` takes, or a function that Numba has compiled. These work
        too, but no faster than in scikit-learn: its other names, any Python callable, and
        "precomputed". With that, `X` holds distances to the training rows, dense or as a graph.
    p : float, default=2
        For "minkowski".
    metric_params : dict, optional
        The metric's other parameters. An omitted `V` or `VI` is estimated from the training rows.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    n_samples_fit_ : int
    effective_metric_ : str or callable
        `metric`, except that "minkowski" has its own name where `p` is 1, 2 or infinite.
    effective_metric_params_ : dict

    Examples
    --------
    >>> from fastproto.neighbors import NearestNeighbors
    >>> model = NearestNeighbors(n_neighbors=2).fit([[0], [3], [4]])
    >>> model.kneighbors([[5]], return_distance=False).tolist()
    [[2, 1]]
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float | None = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    @default_float_errors
    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Keep the rows.

        Parameters
        ----------
        X : array-like of shape (n, d), or (n, n) if the metric is "precomputed"
        y : ignored

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `X` or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [3], [4]]).n_samples_fit_
        3
        """
        return self._fit(X)

    def _warm_up(self, rows: Any) -> None:
        """Warm up both searches if possible. An unused parameter may not suit the rows."""
        distances, _ = self.kneighbors(rows, min(self.n_neighbors or 1, self.n_samples_fit_))
        self.radius_neighbors(rows, distances[:, -1])
