"""The minimum intra-class distance classifier."""

from fastproto._estimators.moments.covariance import CovarianceClassifier

__all__ = ["MICDClassifier"]


class MICDClassifier(CovarianceClassifier):
    """Minimum intra-class distance: the class that is fewest of its own deviations away wins.

    This is the Mahalanobis distance to each class's mean, under that class's covariance. There is
    no log-determinant and no prior. Features that never vary in training are ignored.

    Parameters
    ----------
    covariance : {"full", "diagonal", "pooled"}, default="full"
        A covariance for each class, only its diagonal, or one for all the classes.
    regularization : "auto" or float, default="auto"
        The multiple of each feature's overall variance to add to the diagonal. With 0, a singular
        covariance is an error. "auto" adds nothing unless a covariance is singular. It then warns,
        and adds a share of a feature's spread within the classes, where that is needed.
    n_jobs : int, optional
        Threads. None and -1 are all that this process may use, and -2 is all but one.
    progress : bool, optional
        Whether to show a progress bar. By default it appears after 2 s, on a terminal or in a
        notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (C,)
    means_ : ndarray of shape (C, d)
    covariances_ : ndarray of shape (C, d, d)
        Before regularisation. They divide by N.
    regularization_ : float
        The multiple of each feature's variance that was added, or 0.
    class_ridges_ : ndarray of shape (C, d)
        What was added to the diagonal of each class's covariance.
    ridge_ : ndarray of shape (d,)
        The most that any class got. With a number as `regularization`, they all got that.

    See Also
    --------
    GaussianClassifier : The same, with each class's log-determinant and prior.

    Examples
    --------
    The query is nearer to the mean of "tight", but fewer deviations from that of "wide".

    >>> import fastproto as fp
    >>> X, y = [[-1], [1], [4], [16]], ["tight", "tight", "wide", "wide"]
    >>> fp.MICDClassifier().fit(X, y).predict([[3]]).tolist()
    ['wide']
    """

    def __init__(
        self,
        covariance: str = "full",
        regularization: float | str = "auto",
        *,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.covariance = covariance
        self.regularization = regularization
        self.n_jobs = n_jobs
        self.progress = progress
