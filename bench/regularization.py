"""Choose the amount that regularization="auto" adds, and print the test errors that follow.

The choice sees training sets only: the least mean leave-one-out error over those that have a
singular class. Run as `python bench/regularization.py`.
"""

import warnings

import numpy as np
from datasets import available
from timing import markdown

import fastproto as fp

AMOUNTS = (0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 1.0)
MODELS = {"MICD": fp.MICDClassifier, "Gaussian": fp.GaussianClassifier}


def main() -> None:
    warnings.simplefilter("ignore", fp.SingularCovarianceWarning)
    curves, tests = {}, []
    for name, (X, y, queries, answers) in available(
        "mnist", "usps", "letter", "optdigits", "dna", "monk1"
    ).items():
        fitted = [model().fit(X, y) for model in MODELS.values()]
        errors = [f"{100 - 100 * model.score(queries, answers):.2f}" for model in fitted]
        tests.append([name, fitted[0].regularization_, *errors])
        for rule, model in MODELS.items() if fitted[0].regularization_ else ():
            results = (fp.leave_one_out(model(regularization=r), X, y) for r in AMOUNTS)
            curves[f"{name}, {rule}"] = [100 * result.error for result in results]
    curves["mean"] = list(np.mean(list(curves.values()), axis=0))
    rows = ([name, *(f"{error:.2f}" for error in curve)] for name, curve in curves.items())
    print(markdown(["leave-one-out error, %", *map(str, AMOUNTS)], rows), end="\n\n")
    print(markdown(["test error, %", "amount added", *MODELS], tests))


if __name__ == "__main__":
    main()
