"""The two most accurate classifiers on MNIST, beside FAISS's 10-NN search of the test rows."""

from typing import Any

import fair  # noqa: F401
import numpy as np
from contest import Call, Contest, Workloads, peers
from datasets import Data, real
from timing import ByDotProduct

import fastproto as fp


def _against_faiss(data: Data, predict: Call) -> Contest:
    rivals = {"FAISS": peers("search", data, 10, 2)["FAISS"]}
    return Contest(predict, rivals, lambda found: np.mean(found != data.answers) < 0.02)


def fit_and_predict(model: Any, data: Data) -> Contest:
    return _against_faiss(data, lambda: model.fit(data.X, data.y).predict(data.queries))


def predict_alone(model: Any, data: Data) -> Contest:
    model.fit(data.X, data.y)
    return _against_faiss(data, lambda: model.predict(data.queries))


ACCURATE_RULES: Workloads = {
    "PrototypeClassifier(600) on MNIST, fit": (
        1 / 10,
        lambda: fit_and_predict(fp.PrototypeClassifier(600), real("mnist").astype("f4")),
    ),
    "PrototypeClassifier(600) on MNIST, predict": (
        ByDotProduct(40, 20),
        lambda: predict_alone(fp.PrototypeClassifier(600), real("mnist").astype("f4")),
    ),
    "LocalHullClassifier on MNIST, fit and predict": (
        ByDotProduct(2, 1),
        lambda: fit_and_predict(fp.LocalHullClassifier(), real("mnist").astype("f4")),
    ),
}
