"""Every rule's test error with default settings: `python bench/errors.py`."""

import warnings

import numpy as np
from datasets import available
from scipy.spatial.distance import cdist
from timing import markdown

import fastproto as fp

MODELS = {
    "1-NN": fp.KNeighborsClassifier(1),
    **{
        f"MED {kind}": fp.MEDClassifier(kind)
        for kind in ("mean", "nearest", "furthest", "k_nearest")
    },
    "MICD": fp.MICDClassifier(),
    "Gaussian": fp.GaussianClassifier(),
}


def main() -> None:
    warnings.simplefilter("ignore", fp.SingularCovarianceWarning)
    sets, rows = available("mnist", "usps", "letter", "optdigits", "dna", "monk1", "embeddings"), []
    for name, (X, y, queries, answers) in sets.items():
        k = fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y).best_k
        models = [*MODELS.values(), fp.KNeighborsClassifier(k)]
        rows.append(
            [name, *(f"{100 - 100 * m.fit(X, y).score(queries, answers):.2f}" for m in models)]
        )
        rows[-1][-1] += f" (k = {k})"
    print(markdown(["test error, %", *MODELS, "kNN, k by leave-one-out"], rows))
    small = available("wine", "heart", "liver", "german")
    rows = [
        [name, *(f"{100 * fp.leave_one_out(m, X, y).error:.2f}" for m in MODELS.values())]
        for name, (X, y, *_) in small.items()
    ]
    print("", markdown(["leave-one-out error, %", *MODELS], rows), sep="\n")
    if "letter" in sets:
        X, y, queries, _ = sets["letter"]
        model = fp.MICDClassifier().fit(X, y)
        classes = zip(model.means_, np.linalg.inv(model.covariances_), strict=True)
        theirs = np.hstack([cdist(queries, [mean], "mahalanobis", VI=VI) for mean, VI in classes])
        gap = np.abs(model.class_distances(queries) / theirs - 1).max()
        print(f"\nOn Letter, MICD's distances are within {gap:.0e}, relative, of SciPy's.")


if __name__ == "__main__":
    main()
