"""`python -m fastproto.demo`: each rule on scikit-learn's digits, then one timed search."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NearestNeighbors

import fastproto as fp


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def classify_digits() -> None:
    digits = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(*digits, test_size=0.3, random_state=0)
    local_means = fp.MEDClassifier("k_nearest")
    local_k = fp.leave_one_out_curve(local_means, X, y).best_k
    vote_k = fp.leave_one_out_curve(fp.KNeighborsClassifier(), X, y).best_k
    models = {
        "MED, mean": fp.MEDClassifier("mean"),
        "MED, nearest": fp.MEDClassifier("nearest"),
        "MED, furthest": fp.MEDClassifier("furthest"),
        f"MED, k_nearest (k = {local_k})": local_means.set_params(k=local_k),
        f"kNN vote (k = {vote_k})": fp.KNeighborsClassifier(vote_k),
        "Local hull": fp.LocalHullClassifier(),
        "MICD": fp.MICDClassifier(regularization=0.3),
        "Gaussian": fp.GaussianClassifier(regularization=0.3),
        "CDW, one prototype *": fp.CDWClassifier("mean"),
        "CDW, all prototypes *": fp.CDWClassifier(),
        "50 learned prototypes *": fp.PrototypeClassifier(50),
    }
    print(f"\nDigits: {len(X):,} training and {len(X_test)} test rows; k by leave-one-out\n")
    print(f"{'rule':<28}{'leave-one-out error':>20}{'test error':>13}")
    for name, model in models.items():
        left_out = fp.leave_one_out(model, X, y, folds=3).error
        print(f"{name:<28}{left_out:>20.2%}{1 - model.fit(X, y).score(X_test, y_test):>13.2%}")
    print("* These must be trained, so they are refitted on three folds rather than for each row.")


def time_a_search() -> None:
    random = np.random.default_rng(0)
    prototypes, queries = (random.standard_normal((n, 64), np.float32) for n in (100_000, 3_000))
    fp.nearest(queries, prototypes, 10)  # Compiles whatever the digits did not need.
    ours, our_time = _timed(lambda: fp.nearest(queries, prototypes, 10))
    theirs, their_time = _timed(
        lambda: NearestNeighbors(n_neighbors=10).fit(prototypes).kneighbors(queries)
    )
    print("\nThe 10 nearest of 100,000 x 64 prototypes, for 3,000 queries\n")
    print(f"{'scikit-learn':<28}{their_time:>8.2f} s")
    print(f"{'fastproto':<28}{our_time:>8.2f} s   {their_time / our_time:.1f} times as fast")
    print(f"{'same neighbours':<28}{np.mean(ours.indices == theirs[1]):>10.2%}")


if __name__ == "__main__":
    classify_digits()
    time_a_search()
