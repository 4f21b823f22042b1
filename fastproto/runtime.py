"""Compiling ahead of time, and describing this installation."""

import importlib.metadata
import platform
from collections.abc import Iterable
from typing import Any

import numba
import numpy as np

from fastproto._jit import cache, target, threads, tuning
from fastproto._search.collectors.sorted_lists import LONGEST_SHORT_LIST
from fastproto._search.dataset import compile_helpers
from fastproto.classifiers.cdw import CDWClassifier
from fastproto.classifiers.gaussian import GaussianClassifier
from fastproto.classifiers.knn import KNeighborsClassifier
from fastproto.classifiers.med import MEDClassifier
from fastproto.classifiers.prototype import PrototypeClassifier
from fastproto.evaluation import leave_one_out
from fastproto.index import PrototypeIndex
from fastproto.pairwise import pairwise_distances
from fastproto.plans import ENGINES, use_engine
from fastproto.search import nearest

__all__ = ["show_config", "warm_up"]

_STREAM_VARIANTS = ("QueryMajor", "SingleQuery", "QueryPerLane")
_PACKAGES = ("numpy", "numba", "llvmlite", "scipy", "scikit-learn")


def _search_every_variant(index: PrototypeIndex, queries: Any, filters: bool) -> None:
    for where in (None, np.arange(len(index))) if filters else (None,):
        with tuning.override(gathers=False):
            index.nearest(queries[:50], 2, where=where)
            index.nearest(queries[:1], per_class=True, where=where)
            index.within(queries[:50], 0.1, where=where)


def _warm_sparse(filters: bool) -> None:
    import scipy.sparse

    random = np.random.default_rng(0)
    X = scipy.sparse.csr_array(random.random((600, 20)) * (random.random((600, 20)) < 0.1))
    y = np.arange(600) % 3
    index = PrototypeIndex(X, y)
    for engine in (None, "direct", "inverted"):
        with use_engine(engine):
            _search_every_variant(index, X, filters)
    pairwise_distances(X[:2], metric="cosine")
    for prototype in ("mean", "k_nearest"):
        leave_one_out(MEDClassifier(prototype, metric="cosine"), X, y)


def _warm_searches(metric: Any, filters: bool) -> None:
    """Each engine, with each collector. These rows suit any metric, and are bits or are not."""
    rows, labels = np.random.default_rng(0).random((300, 2)), np.arange(300) % 3
    variants = (("stream", variant) for variant in _STREAM_VARIANTS)
    for engine, variant in *((name, None) for name in ENGINES), *variants:
        for X in (rows, rows.round()) if metric == "hamming" else (rows,):
            index = PrototypeIndex(X, labels, metric=metric)
            with use_engine(engine), tuning.override(stream_variant=variant, task_seconds=1e-9):
                _search_every_variant(index, X, filters)
            pairwise_distances(X[:2], metric=metric)


def warm_up(metrics: Iterable[Any] = (), *, sparse: bool = False, filters: bool = False) -> None:
    """Compile the kernels now, into the disk cache, so that no later call or process has to.

    The cache is for one kind of processor, so run this on the kind that will use it.

    Parameters
    ----------
    metrics : iterable of str or function, optional
        The Minkowski, matrix, cosine and correlation metrics share one set of kernels, which is
        always compiled. Every other has its own, so list those that you use.
    sparse : bool, default=False
        Whether to compile the kernels for sparse rows too.
    filters : bool, default=False
        Whether to compile those for an index that is filtered or has had rows removed, which
        also serve `groups` and `condense`.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.warm_up()
    """
    for metric in (metrics := ("euclidean", *metrics)):
        _warm_searches(metric, filters)
    if sparse:  # All the metrics that read stored entries share these.
        _warm_sparse(filters)
    random = np.random.default_rng(0)
    X, y = random.integers(0, 256, (300, 12), np.uint8), np.arange(300) % 3
    compile_helpers(workers=2)  # A container build may have only one thread.
    with tuning.override(fused_seconds=0):
        nearest(None, np.zeros((600, 2)))  # Repeated rows.
    # A fused search has kernels for each of the stream's variants, and with no screen.
    fused = [(None, "manhattan"), *((variant, "euclidean") for variant in _STREAM_VARIANTS)]
    for variant, metric in fused + [(None, "inner_product")] * ("inner_product" in metrics):
        with tuning.override(stream_variant=variant, kept_fused_seconds=1):
            model = KNeighborsClassifier(1, metric=metric).fit(X, y)
            model.predict(X[:50])
            for k in (1, LONGEST_SHORT_LIST + 1):
                model.kneighbors(X[:50], k)
    with tuning.override(task_seconds=1e-9):
        for engine in ENGINES:
            with use_engine(engine):
                nearest(X[:50], X, 2)
                nearest(X[:1] + 0.5, X, 2)
        pairwise_distances(X, metric="correlation")
        for model in (
            KNeighborsClassifier(),
            MEDClassifier(),
            MEDClassifier("k_nearest", metric="mahalanobis"),
            GaussianClassifier(),
            GaussianClassifier("diagonal"),
            GaussianClassifier("pooled"),
            CDWClassifier(max_iter=1),
        ):
            leave_one_out(model, X, y)
        with use_engine("direct"):  # As for large classes, which are searched one by one.
            CDWClassifier(max_iter=1).fit(X, y)
        PrototypeClassifier(max_iter=1).fit(X, y)
        leave_one_out(GaussianClassifier(), X, y, groups=np.arange(len(X)) // 2)
        pairs = np.arange(12.0).reshape(4, 3)  # In classes of two rows, which take real refits.
        leave_one_out(GaussianClassifier("diagonal"), pairs, [0, 0, 1, 1])


def show_config() -> None:
    """Print what a bug report needs: versions, the processor, threads and the cache.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.show_config()  # doctest: +ELLIPSIS
    fastproto ...
    """
    threads.start()  # Numba picks its threading layer only now.
    native = {
        "int16": target.TARGET.has_int16_dots,
        "int8": target.TARGET.has_int8_dots,
        "matrix": target.TARGET.has_matrix_unit,
        "narrow": target.TARGET.has_narrow_dots,
    }
    facts = {
        "fastproto": importlib.metadata.version("fastproto-classify"),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _PACKAGES},
        "system": platform.platform(),
        "processor": target.CPU_NAME,
        "vectors": f"{target.VECTOR_BITS} bits, tiles of {target.TILE_ROWS} x {target.PANEL}",
        "dot products": ", ".join(name for name, has in native.items() if has) or "portable only",
        "threads": f"{threads.count_workers(None)} ({numba.threading_layer()})",
        "cache": ", ".join(map(str, cache.folders())),
    }
    print("\n".join(f"{name:<14}{value}" for name, value in facts.items()))
