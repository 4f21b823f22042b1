"""The workloads that choose a model's settings, or its rows."""

import fair  # noqa: F401
import numpy as np
from contest import Contest, Workloads, mostly_equal
from datasets import Data, real, training_groups
from imblearn.under_sampling import CondensedNearestNeighbour, EditedNearestNeighbours
from sklearn import neighbors
from sklearn.model_selection import GridSearchCV

import fastproto as fp


def by_groups(name: str) -> Contest:
    data, groups, model = real(name).astype("f4"), training_groups(name), fp.KNeighborsClassifier()

    def refit(row: int) -> np.ndarray:
        rest = groups != groups[row]
        return model.fit(data.X[rest], data.y[rest]).predict(data.X[[row]])

    return Contest(
        lambda: fp.leave_one_out(model, data.X, data.y, groups).predictions,
        {"ours without groups": lambda: fp.leave_one_out(model, data.X, data.y)},
        lambda found: all(found[row] == refit(row) for row in range(20)),
    )


def grid_search(data: Data) -> Contest:
    grid = {"n_neighbors": range(1, 26), "weights": ["uniform", "distance"]}
    theirs = GridSearchCV(neighbors.KNeighborsClassifier(), grid, cv=5, n_jobs=-1)
    X, ours = data.X.astype("f4"), fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), grid)
    return Contest(
        lambda: ours.fit(X, data.y).best_score_,
        {"GridSearchCV, 5 folds": lambda: theirs.fit(X, data.y).best_score_},
        lambda score: score == np.mean(ours.best_estimator_.predict(None) == data.y),
        lambda mine, theirs: abs(mine - theirs) < 0.02,
    )


def condensing(data: Data) -> Contest:
    """Its peer condenses each class against the smallest alone, which is an easier task."""
    X, theirs = data.X.astype("f4"), CondensedNearestNeighbour(random_state=0, n_jobs=-1)
    return Contest(
        lambda: fp.condense(X, data.y),
        {"imbalanced-learn": lambda: theirs.fit_resample(X, data.y)},
        lambda kept: fp.KNeighborsClassifier(1).fit(X[kept], data.y[kept]).score(X, data.y) == 1,
    )


def editing(data: Data) -> Contest:
    X, theirs = (
        data.X.astype("f4"),
        EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode", n_jobs=-1),
    )

    def kept_by_peer() -> np.ndarray:
        theirs.fit_resample(X, data.y)
        return theirs.sample_indices_

    def as_mask(kept: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(len(X)), kept)

    votes = fp.KNeighborsClassifier(3).fit(X, data.y).predict(None)
    return Contest(
        lambda: fp.edit(X, data.y),
        {"imbalanced-learn": kept_by_peer},
        lambda kept: np.array_equal(as_mask(kept), votes == data.y),
        lambda mine, others: mostly_equal(as_mask(mine), as_mask(others)),
    )


CHOOSING: Workloads = {
    "kNN on embeddings, leave-one-out with groups": (1 / 1.3, lambda: by_groups("embeddings")),
    "LeaveOneOutSearch on Letter, 25 k x 2 weights": (50, lambda: grid_search(real("letter"))),
    "condense, Letter": (100, lambda: condensing(real("letter"))),
    "edit, Letter": (5, lambda: editing(real("letter"))),
}
