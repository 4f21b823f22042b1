"""How well margins find wrong labels, and how honest calibrated classifiers are.

`python bench/trust.py` runs every section; name some to run only those.
"""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

import fair  # noqa: F401
import numpy as np
from datasets import Data, available, training_groups
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss
from timing import markdown

import fastproto as fp

_FLIPPED_SHARE = 0.02
MODELS = {
    "mean MED": fp.MEDClassifier(),
    "nearest MED": fp.MEDClassifier("nearest"),
    "k_nearest MED": fp.MEDClassifier("k_nearest"),
    "Gaussian": fp.GaussianClassifier(),
}


def flipped_labels() -> str:
    """Each flip is to another class at random. The figures are means over three seeds."""
    models, rows = {"kNN": fp.KNeighborsClassifier(), **MODELS}, []
    for name, data in available("usps", "letter").items():
        classes, numbers = np.unique(data.y, return_inverse=True)
        count, shares = round(_FLIPPED_SHARE * len(numbers)), []
        for random in map(np.random.default_rng, range(3)):
            flips, y = random.choice(len(numbers), count, replace=False), numbers.copy()
            y[flips] = (y[flips] + random.integers(1, len(classes), count)) % len(classes)
            margins = (fp.leave_one_out(model, data.X, y).margins for model in models.values())
            shares.append(
                [np.isin(each.argsort(kind="stable")[:count], flips).mean() for each in margins]
            )
        rows.append([name, count, *(f"{100 * share:.1f}" for share in np.mean(shares, axis=0))])
    return markdown(["flips found, %", "flips", *models], rows)


def _cases() -> Iterator[tuple[list[str], Any, Data, Any]]:
    """Each one's names, classifier, data and groups."""
    models = MODELS | {"diagonal prototypes": fp.PrototypeClassifier(rank=0)}
    del models["nearest MED"]
    for name, data in available("usps", "letter", "optdigits", "dna").items():
        yield from (([name, label], model, data, None) for label, model in models.items())
    for name, data in available("embeddings").items():
        yield [name, "k_nearest MED"], models["k_nearest MED"], data, training_groups(name)


def _shuffled(data: Data) -> Data:
    """A random split of the same sizes, so that no drift can part the two sides."""
    X, y = np.vstack([data.X, data.queries]), np.concatenate([data.y, data.answers])
    training, test = np.split(np.random.default_rng(0).permutation(len(y)), [len(data.y)])
    return Data(X[training], y[training], X[test], y[test])


def coverage() -> str:
    def measured(model: Any, data: Data, groups: Any) -> list[str]:
        ours = fp.CalibratedClassifier(model).fit(data.X, data.y, groups)
        is_true = data.answers[:, None] == ours.classes_
        sets = [ours.predict_set(data.queries, level) for level in (0.9, 0.95)]
        covered = (f"{100 * (each & is_true).any(axis=1).mean():.1f}" for each in sets)
        return [", ".join(covered), f"{sets[1].sum(axis=1).mean():.1f}"]

    rows = [
        [*names, *measured(model, data, groups), measured(model, _shuffled(data), None)[0]]
        for names, model, data, groups in _cases()
    ]
    header = "covered at 90, 95 %", "classes in a set", "covered, shuffled"
    return markdown(["data", "classifier", *header], rows)


def log_losses() -> str:
    rows = []
    for names, model, data, groups in _cases():
        ours = fp.CalibratedClassifier(model).fit(data.X, data.y, groups)
        theirs = (CalibratedClassifierCV(model, method=each) for each in ("sigmoid", "isotonic"))
        fitted = ours, *(each.fit(data.X, data.y) for each in theirs)
        found = (each.predict_proba(data.queries) for each in fitted)
        rows.append(
            [*names, *(f"{log_loss(data.answers, p, labels=ours.classes_):.3f}" for p in found)]
        )
    return markdown(["data", "classifier", "log loss", "sigmoid", "isotonic"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fp.SingularCovarianceWarning)
    for section in (flipped_labels, coverage, log_losses):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(section(), end="\n\n", flush=True)
