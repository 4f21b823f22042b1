"""A pytest plugin that runs scikit-learn's own neighbours tests on our classes.

`make test-sklearn` loads it. A difference that docs/migrating.md explains is an expected failure,
and the run fails if those are more than 3 % of the tests.
"""

import re

import pytest

import fastproto.neighbors

LEAST_PASSING_SHARE = 0.97
DIFFERENCES = {
    r"test_k_and_radius_neighbors_duplicates": "equal distances go to the lower index",
    r"test_auto_algorithm.*_tree": "a planner chooses among our own engines",
    r"test_neighbors_minkowski_semimetric_algo_error.*KNeighborsClassifier": "released programs",
    r"test_\w+_brute_backend.*mahalanobis": "VI must be positive semi-definite",
    r"test_kde_algorithm_metric_choice.haversine-(auto|ball)": "angles are checked",
    r"test_query_haversine": "angles are checked",
    r"test_lof_error_n_neighbors_too_large|test_array_object_type": "errors have our own words",
    r"test_bad_pyfunc_metric": "a function may return text that is a number",
}
# These call or import scikit-learn's private names, so they say nothing of our classes.
PRIVATE = (
    r"test_(neighbors_heap|node_heap|simultaneous_sort|\w+_is_\w+64_subclass|\w+_numerical_consistency"
    r"|lof$|lof\[|lof_precomputed|toy_example_collapse_points|finite_differences)"
)
_outcomes = []


def pytest_configure(config):
    # The algorithms that the tests compare ours with must keep scikit-learn's own neighbours.
    import sklearn.cluster
    import sklearn.impute
    import sklearn.manifold

    for name in sklearn.neighbors.__all__:
        setattr(sklearn.neighbors, name, getattr(fastproto.neighbors, name))
    sklearn.impute.KNNImputer = fastproto.KNNImputer
    # The trees' tests import them from where they are defined, in both precisions.
    for module, name in (
        (sklearn.neighbors._kd_tree, "KDTree"),
        (sklearn.neighbors._ball_tree, "BallTree"),
    ):
        for precision in "", "32", "64":
            setattr(module, name + precision, getattr(fastproto, name))


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not re.match(PRIVATE, item.name)]
    for item in items:
        for pattern, reason in DIFFERENCES.items():
            if re.match(pattern, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason))


def pytest_runtest_logreport(report):
    if report.when == "call" and (not report.skipped or hasattr(report, "wasxfail")):
        _outcomes.append(report.passed)


def pytest_sessionfinish(session):
    if not _outcomes or sum(_outcomes) < LEAST_PASSING_SHARE * len(_outcomes):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    share = sum(_outcomes) / max(1, len(_outcomes))
    terminalreporter.write_line(f"{sum(_outcomes)} of {len(_outcomes)} pass: {share:.1%}")
