"""The minimum intra-class distance classifier."""

from fastproto.classifiers._covariance import CovarianceClassifier


class MICDClassifier(CovarianceClassifier):
    """The class that is fewest of its own standard deviations away wins.

    There is no log-determinant and no prior. Features that never vary in training are ignored.

    Parameters
    ----------
    covariance : "full", "diagonal" or "pooled"
    regularization : "auto" or a number
        The multiple of each feature's overall variance to add to the diagonal. "auto" adds
        nothing unless a covariance is singular, and then warns. With 0 that is an error.
    n_jobs, progress
        Threads (default: all) and the progress bar (default: after 2 s, if someone can see it).

    Attributes
    ----------
    classes_ : (C,)
    means_ : (C, d)
    covariances_ : (C, d, d)
    regularization_ : float
    """

    __module__ = "fastproto"

    def __init__(
        self,
        covariance: str = "full",
        regularization: float | str = "auto",
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.covariance, self.regularization = covariance, regularization
        self.n_jobs, self.progress = n_jobs, progress
