"""The warning and the error that are fastproto's own."""

__all__ = ["DegenerateEstimate", "SingularCovarianceWarning"]


class SingularCovarianceWarning(UserWarning):
    """The data does not vary in some direction, and the model has made up for that.

    Examples
    --------
    >>> import warnings
    >>> import fastproto as fp
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", fp.SingularCovarianceWarning)
    ...     whitener = fp.Whitener().fit([[0, 0], [1, 1], [2, 2]])
    """


class DegenerateEstimate(ValueError):
    """The rows do not vary enough for `V` or `VI` to be estimated from them.

    Examples
    --------
    >>> import fastproto as fp
    >>> from fastproto.metrics import DegenerateEstimate
    >>> try:
    ...     fp.nearest([[0, 0]], [[1, 5], [2, 5]], metric="seuclidean")
    ... except DegenerateEstimate:
    ...     print("The second feature is constant.")
    The second feature is constant.
    """
