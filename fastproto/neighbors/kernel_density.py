"""Kernel density estimation."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import gammainc
from sklearn.utils import check_random_state

from fastproto._data.parameters import check_choice, check_count, check_number
from fastproto._data.sparse_table import checked_table
from fastproto._dense import smoothing
from fastproto._estimators.model import Model
from fastproto._jit import Array, Run, default_float_errors
from fastproto._jit.memory import refuse_oversized
from fastproto.neighbors.trees import BallTree, KDTree

__all__ = ["KernelDensity"]

_RULES = ("scott", "silverman")


class KernelDensity(Model):
    """Estimates a probability density as the mean of a kernel around each training row.

    It stands in for scikit-learn's class of the same name. Its sums are exact to rounding, even
    far out in the tails.

    Parameters
    ----------
    bandwidth : float, "scott" or "silverman", default=1.0
        The two rules depend only on the shape of `X`, so they suit standardised features.
    algorithm : {"auto", "kd_tree", "ball_tree"}, default="auto"
        It only limits the metrics that are accepted, as in scikit-learn.
    kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}
    metric : str, default="euclidean"
        One of `BallTree.valid_metrics`. The density integrates to 1 only under the Euclidean.
    atol, rtol, breadth_first, leaf_size
        Accepted for compatibility. They change no result.
    metric_params : dict, optional
    n_jobs, progress : optional
        As for `NearestNeighbors`.

    Attributes
    ----------
    bandwidth_ : float
    tree_ : KDTree or BallTree

    Examples
    --------
    >>> import numpy as np
    >>> from fastproto.neighbors import KernelDensity
    >>> model = KernelDensity(kernel="tophat", bandwidth=1).fit([[0], [1]])
    >>> np.exp(model.score_samples([[0.5], [1.5], [3]])).round(9).tolist()
    [0.5, 0.25, 0.0]
    """

    tree_: KDTree | BallTree
    bandwidth_: float

    def __init__(
        self,
        *,
        bandwidth: float | str = 1.0,
        algorithm: str = "auto",
        kernel: str = "gaussian",
        metric: str = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.bandwidth = bandwidth
        self.algorithm = algorithm
        self.kernel = kernel
        self.metric = metric
        self.atol = atol
        self.rtol = rtol
        self.breadth_first = breadth_first
        self.leaf_size = leaf_size
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.progress = progress

    def _make_live(self) -> Any:
        return self.tree_._model

    def _example_rows(self) -> Any:
        return self._live._fit_X

    def _warm_up(self, rows: Any) -> None:
        self.score_samples(rows)

    def _bandwidth_for(self, n_rows: int, width: int) -> float:
        if not isinstance(self.bandwidth, str):
            return check_number(self.bandwidth, "bandwidth", positive=True)
        is_scott = check_choice(self.bandwidth, "bandwidth", _RULES) == "scott"
        return float((n_rows if is_scott else n_rows * (width + 2) / 4) ** (-1 / (width + 4)))

    @default_float_errors
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Keep the rows.

        Parameters
        ----------
        X : array-like of shape (n, d)
        y : ignored
        sample_weight : array-like of shape (n,), optional

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If an argument or a parameter is bad. The model is then as it was.

        Examples
        --------
        >>> from fastproto.neighbors import KernelDensity
        >>> KernelDensity(bandwidth="scott").fit([[at] for at in range(32)]).bandwidth_
        0.5
        """
        check_choice(self.kernel, "kernel", smoothing.NAMES)
        check_choice(self.algorithm, "algorithm", ("auto", "kd_tree", "ball_tree"))
        check_number(self.atol, "atol")
        check_number(self.rtol, "rtol")
        suits_kd_tree = self.algorithm == "auto" and self.metric in KDTree.valid_metrics
        kind = KDTree if suits_kd_tree or self.algorithm == "kd_tree" else BallTree
        options = {"n_jobs": self.n_jobs, "progress": self.progress, **(self.metric_params or {})}
        tree = kind(X, self.leaf_size, self.metric, sample_weight, **options)
        n_rows, width = tree._model._fit_X.shape
        fitted = {"tree_": tree, "bandwidth_": self._bandwidth_for(n_rows, width)}
        return self._adopt(self._draft(width, tree._model._saved["columns"], {}, **fitted))

    @default_float_errors
    def score_samples(self, X: ArrayLike) -> Array:
        """The logarithm of the density at each row.

        Parameters
        ----------
        X : array-like of shape (m, d)

        Returns
        -------
        ndarray of shape (m,)

        Examples
        --------
        >>> from fastproto.neighbors import KernelDensity
        >>> KernelDensity().fit([[0]]).score_samples([[0], [100]]).round(3).tolist()
        [-0.919, -5000.919]
        """
        queries = self._queries(X)
        with self._run() as run:
            sums = self.tree_._log_kernel_sums(queries, self.bandwidth_, self.kernel, run)
        return sums - np.log(self.tree_.sum_weight)

    def score(self, X: ArrayLike, y: Any = None) -> float:
        """The log likelihood of all the rows.

        Parameters
        ----------
        X : array-like of shape (m, d)
        y : ignored

        Returns
        -------
        float

        Examples
        --------
        >>> from fastproto.neighbors import KernelDensity
        >>> round(KernelDensity().fit([[0]]).score([[0], [0]]), 3)
        -1.838
        """
        return float(self.score_samples(X).sum())

    @default_float_errors
    def sample(self, n_samples: int = 1, random_state: Any = None) -> Array:
        """Draw rows from the density. A seed gives the rows that it does in scikit-learn.

        Parameters
        ----------
        n_samples : int, default=1
        random_state : int or RandomState, optional

        Returns
        -------
        ndarray of shape (n_samples, d)

        Raises
        ------
        NotImplementedError
            Unless the kernel is "gaussian" or "tophat".

        Examples
        --------
        >>> from fastproto.neighbors import KernelDensity
        >>> KernelDensity(bandwidth=0.01).fit([[5]]).sample(2, random_state=0).round().tolist()
        [[5.0], [5.0]]
        """
        self._require_fit()
        if self.kernel not in ("gaussian", "tophat"):
            raise NotImplementedError("Only the 'gaussian' and 'tophat' kernels can be sampled.")
        shape = check_count(n_samples, "n_samples", 0), self.n_features_in_
        refuse_oversized(shape, 24, "Draw the rows in batches.")
        random = check_random_state(random_state)
        rows = checked_table(self._live._fit_X, "X")
        places = random.uniform(size=shape[0])
        if (weights := self.tree_.sample_weight) is None:
            chosen = (places * len(rows)).astype(np.int64)
        else:
            totals = np.cumsum(weights)
            chosen = totals.searchsorted(places * totals[-1])
        steps = random.normal(size=shape)
        if self.kernel == "tophat":
            # A normal vector's squared length is chi-squared, so its quantile is uniform.
            squares = np.square(steps).sum(axis=1, keepdims=True)
            steps *= gammainc(shape[1] / 2, squares / 2) ** (1 / shape[1]) / np.sqrt(squares)
        return rows.block(chosen, Run(1)) + self.bandwidth_ * steps
