"""How well margins find wrong labels, and how honest calibrated classifiers are.

`python bench/trust.py`
"""

import warnings

import fair  # noqa: F401
import numpy as np
from datasets import available, training_groups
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


def calibration() -> str:
    rows, models = [], MODELS | {"PrototypeClassifier": fp.PrototypeClassifier()}
    del models["nearest MED"]
    for name, data in available("usps", "letter", "optdigits", "dna", "embeddings").items():
        groups = training_groups(name) if name == "embeddings" else None
        for label, model in models.items():
            if groups is not None and label != "k_nearest MED":
                continue
            ours = fp.CalibratedClassifier(model).fit(data.X, data.y, groups)
            is_true = data.answers[:, None] == ours.classes_
            sets = [ours.predict_set(data.queries, level) for level in (0.9, 0.95)]
            coverage = [f"{100 * (each & is_true).any(axis=1).mean():.1f}" for each in sets]
            theirs = [
                CalibratedClassifierCV(model, method=method) for method in ("sigmoid", "isotonic")
            ]
            fitted = ours, *(each.fit(data.X, data.y) for each in theirs)
            found = (each.predict_proba(data.queries) for each in fitted)
            losses = [f"{log_loss(data.answers, p, labels=ours.classes_):.3f}" for p in found]
            rows.append([name, label, *coverage, f"{sets[1].sum(axis=1).mean():.1f}", *losses])
    coverages = "covered at 90 %", "at 95 %", "classes in a set"
    return markdown(["data", "classifier", *coverages, "log loss", "sigmoid", "isotonic"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fp.SingularCovarianceWarning)
    print(flipped_labels(), end="\n\n", flush=True)
    print(calibration())
