"""How the amounts that `regularization="auto"` adds were chosen.

`python bench/regularization.py` cross-validates the Gaussian classifier over the two amounts, on
those training sets that have a singular class. The choice sees no test data. Errors differ widely
between the sets, so it goes by their geometric mean.
"""

import itertools
import warnings
from typing import Any

import numpy as np
from datasets import available
from sklearn.model_selection import StratifiedKFold
from timing import markdown

import fastproto as fp
from fastproto._data.table import Table
from fastproto._dense.linalg import has_full_rank
from fastproto._estimators.moments.quadratic_predictor import QuadraticPredictor, Regularized
from fastproto._estimators.moments.ridge import AUTO, Amounts, auto_ridges
from fastproto._jit.run import Run

SETS = ("mnist", "usps", "optdigits", "dna", "monk1", "embeddings")
CANDIDATES = [Amounts(*pair) for pair in itertools.product((0.1, 0.3, 1), (0.02, 0.05, 0.1))]
_MOST_HELD_OUT = 12_000  # A large set has enough of them after its first folds.


def cross_validated_errors(X: Any, y: Any) -> list[float]:
    """In %, for each candidate."""
    spec, mistakes = fp.GaussianClassifier().__fastproto_fit_spec__(), []
    for train, held_out in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        summary = spec.summarize(Table(X[train], "X"), y[train], None, Run())
        moments, wrong = summary.moments, []
        varying = np.flatnonzero(moments.overall_variances)
        covariances = moments.covariances[:, varying][:, :, varying]
        singular = np.flatnonzero([not has_full_rank(each) for each in covariances])
        for amounts in CANDIDATES:
            held = Regularized(varying, auto_ridges(moments, varying, singular, amounts))
            predictor = QuadraticPredictor(summary.classes, moments, spec.settings, held)
            winners = predictor.predict(Table(X[held_out], "X"), Run())
            wrong.append(summary.classes[winners] != y[held_out])
        mistakes += list(np.transpose(wrong))
        if len(mistakes) >= _MOST_HELD_OUT:
            break
    return list(100 * np.mean(mistakes, axis=0))


def main() -> None:
    warnings.simplefilter("ignore")
    errors = {name: cross_validated_errors(X, y) for name, (X, y, *_) in available(*SETS).items()}
    errors["geometric mean"] = list(np.exp(np.log(list(errors.values())).mean(axis=0)))
    rows = (
        [f"{amounts.of_variance}, {amounts.of_range}" + " (auto)" * (amounts == AUTO)]
        + [f"{column[at]:.2f}" for column in errors.values()]
        for at, amounts in enumerate(CANDIDATES)
    )
    print(markdown(["shares of variance and of range", *errors], rows))


if __name__ == "__main__":
    main()
