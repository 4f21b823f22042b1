"""The table of workloads. Each gives our call, its rivals, and a check on each one's answer."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import fair  # noqa: F401
import numpy as np
from datasets import Data, blobs, real, uniform
from peers import PEERS
from scipy.spatial.distance import cdist
from sklearn import neighbors

import fastproto as fp
from fastproto import reference

Call = Callable[[], Any]


class Contest(NamedTuple):
    ours: Call
    rivals: dict[str, Call]
    is_right: Callable[[Any], bool]  # For our answer.
    agrees: Callable[[Any, Any], bool] | None = None  # For (ours, a rival's), if they should.
    is_kept: bool = False  # Whether each side is fitted or built once, outside the timing.


def _close(ours: Any, theirs: Any) -> bool:
    """Loose, because most peers round to float32 before they subtract."""
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * np.max(ours))


def _mostly_equal(ours: Any, theirs: Any) -> bool:
    return np.mean(np.equal(ours, theirs)) > 0.98


def _peers(task: str, *arguments: Any) -> dict[str, Call]:
    return {name: partial(call, *arguments) for name, call in PEERS[task].items()}


def _sample_distances(data: Data, p: float = 2) -> Any:
    return cdist(data.queries[:20], data.X, "minkowski", p=p)


def _exact(found: Any, expected: Any) -> bool:
    return np.allclose(found[: len(expected)], expected, rtol=1e-12, atol=0)


def search(data: Data, k: int = 10, p: float = 2) -> Contest:
    return Contest(
        lambda: fp.nearest(data.queries, data.X, k, metric="minkowski", p=p).distances,
        _peers("search", data, k, p),
        lambda found: _exact(found, np.sort(_sample_distances(data, p))[:, :k]),
        _close,
    )


def curve(data: Data) -> Contest:
    """Against one search with k = 26, which leaves the peers' votes uncounted."""
    model = fp.KNeighborsClassifier(1)
    return Contest(
        lambda: fp.leave_one_out_curve(model, data.X, data.y),
        _peers("search", data._replace(X=data.X.astype("f4"), queries=data.X.astype("f4")), 26, 2),
        lambda found: found.errors[0] == np.mean(model.fit(data.X, data.y).predict(None) != data.y),
    )


def furthest(data: Data) -> Contest:
    return Contest(
        lambda: fp.furthest(data.queries, data.X, 10).distances,
        {"our nearest": search(data).ours},
        lambda found: _exact(found, np.sort(_sample_distances(data))[:, :-11:-1]),
    )


def per_class(data: Data) -> Contest:
    return Contest(
        lambda: fp.PrototypeIndex(data.X, data.y).nearest(data.queries, per_class=True).distances,
        {"our nearest": search(data, 1).ours},
        lambda found: _exact(found[:, 3, 0], _sample_distances(data)[:, data.y == 3].min(axis=1)),
    )


def pairwise(data: Data, metric: str) -> Contest:
    return Contest(
        lambda: fp.pairwise_distances(data.queries, data.X, metric),
        _peers("pairwise", data, metric),
        lambda found: _exact(found, cdist(data.queries[:20], data.X, metric)),
        _close,
    )


def fit_predict(model: Any, task: str, data: Data) -> Contest:
    return Contest(
        lambda: model.fit(data.X, data.y).predict(data.X),
        _peers(task, data),
        lambda found: np.array_equal(found[:999], model.class_distances(data.X[:999]).argmin(1)),
        _mostly_equal,
    )


def micd(data: Data) -> Contest:
    """No peer has this rule, so it meets our Gaussian classifier, which does the same work."""
    gaussian = fit_predict(fp.GaussianClassifier(), "quadratic", data)
    contest = fit_predict(fp.MICDClassifier(), "quadratic", data)
    return contest._replace(rivals={"our Gaussian": gaussian.ours})


def left_out(model: Any, data: Data) -> Contest:
    def refit(row: int) -> Any:
        return model.fit(np.delete(data.X, row, 0), np.delete(data.y, row)).predict(data.X[[row]])

    return Contest(
        lambda: fp.leave_one_out(model, data.X, data.y).predictions,
        {"our fit and predict": lambda: model.fit(data.X, data.y).predict(data.X)},
        lambda found: all(found[row] == refit(row) for row in range(3)),
        _mostly_equal,
    )


def single_rows(ours: Any, task: str, data: Data) -> Contest:
    rows = data.queries[:1000, None].astype("f8")

    def one_by_one(make: Call) -> Call:
        fitted = cache(lambda: make().fit(data.X.astype("f8"), data.y))  # At the warming call.
        return lambda: np.concatenate([*map(fitted().predict, rows)])

    return Contest(
        one_by_one(lambda: ours),
        {name: one_by_one(make) for name, make in PEERS[task].items()},
        lambda found: np.array_equal(found, ours.predict(data.queries[:1000])),
        _mostly_equal,
        is_kept=True,
    )


def cdw_steps(data: Data, steps: int = 20) -> Contest:
    """A whole fit, against one of scikit-learn's leave-one-out passes for each step.

    Step 0 and the two starts that are tried are steps too.
    """
    ours = fp.CDWClassifier(max_iter=steps - 3, n_iter_no_change=None)
    theirs = neighbors.KNeighborsClassifier(1, n_jobs=-1).fit(data.X.astype("f8"), data.y)
    return Contest(
        lambda: ours.fit(data.X, data.y).history_["loo_error"],
        {"scikit-learn": lambda: [theirs.score(None, data.y) for _ in range(steps)]},
        lambda errors: len(errors) == steps - 2 and errors[-1] < errors[0],
    )


def against_oracle(data: Data) -> Contest:
    oracle = {"pure Python": lambda: reference.nearest(data.queries, data.X, 10)[0]}
    return search(data)._replace(rivals=oracle, agrees=_exact)


def _million() -> Data:
    return blobs(1_000_000, 0, 64, "f8")


# name: (target ratio, the contest). Shapes are prototypes x queries x features.
WORKLOADS: dict[str, tuple[float | None, Callable[[], Contest]]] = {
    "blobs 100,000 x 5,000 x 16": (3, lambda: search(blobs(100_000, 5_000, 16))),
    "blobs 100,000 x 5,000 x 128": (3.5, lambda: search(blobs(100_000, 5_000, 128))),
    "blobs 100,000 x 5,000 x 128, float64": (7, lambda: search(blobs(100_000, 5_000, 128, "f8"))),
    "blobs 30,000 x 3,000 x 784": (2, lambda: search(blobs(30_000, 3_000, 784))),
    "MNIST, uint8": (8, lambda: search(real("mnist"))),
    "MNIST, float32": (8, lambda: search(real("mnist").astype("f4"))),
    "MNIST, leave-one-out for k = 1..25": (10, lambda: curve(real("mnist"))),
    "uniform 1,000,000 x 100,000 x 3, float64": (1.5, lambda: search(uniform(10**6, 10**5, 3))),
    "uniform 1,000,000 x 100,000 x 8, float64": (3, lambda: search(uniform(10**6, 10**5, 8))),
    "Manhattan, blobs 20,000 x 2,000 x 64": (3, lambda: search(blobs(20_000, 2_000, 64), p=1)),
    "Chebyshev, the same": (10, lambda: search(blobs(20_000, 2_000, 64), p=np.inf)),
    "Minkowski p = 3, the same": (10, lambda: search(blobs(20_000, 2_000, 64), p=3)),
    "furthest, blobs at 128": (1 / 1.5, lambda: furthest(blobs(100_000, 5_000, 128))),
    "per class, k = 1, blobs at 128": (1 / 1.5, lambda: per_class(blobs(100_000, 5_000, 128))),
    "pairwise 5,000 x 5,000 x 64, float64": (
        2,
        lambda: pairwise(blobs(5_000, 5_000, 64, "f8"), "euclidean"),
    ),
    "pairwise, Manhattan": (5, lambda: pairwise(blobs(5_000, 5_000, 64, "f8"), "cityblock")),
    "pairwise, 2 features": (1.5, lambda: pairwise(blobs(5_000, 5_000, 2, "f8"), "euclidean")),
    "mean MED, fit and predict, 1,000,000 x 64": (
        10,
        lambda: fit_predict(fp.MEDClassifier(), "mean", _million()),
    ),
    "mean MED, leave-one-out": (1 / 3, lambda: left_out(fp.MEDClassifier(), _million())),
    "Gaussian, fit and predict, 1,000,000 x 64": (
        10,
        lambda: fit_predict(fp.GaussianClassifier(), "quadratic", _million()),
    ),
    "MICD, fit and predict, 1,000,000 x 64": (None, lambda: micd(_million())),
    "MICD, leave-one-out": (1 / 3, lambda: left_out(fp.MICDClassifier(), _million())),
    "Gaussian, leave-one-out": (1 / 3, lambda: left_out(fp.GaussianClassifier(), _million())),
    "mean MED, 1,000 single rows of Letter": (
        3,
        lambda: single_rows(fp.MEDClassifier(), "kept mean", real("letter")),
    ),
    "kNN, 1,000 single rows of Letter": (
        3,
        lambda: single_rows(fp.KNeighborsClassifier(), "kept vote", real("letter")),
    ),
    "CDW on Letter, 20 steps": (5, lambda: cdw_steps(real("letter"))),
    "oracle, blobs 2,000 x 100 x 16": (None, lambda: against_oracle(blobs(2_000, 100, 16))),
}
