"""Every estimator gives on sparse rows what it gives on their dense copy."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sparse_data import METRICS, table, widened
from support import assert_same, classifiers

import fastproto as fp
from fastproto import distributed as fpd
from fastproto.classifiers.med import PROTOTYPES

pytestmark = pytest.mark.filterwarnings("ignore::fastproto.SingularCovarianceWarning")
BY_DISTANCE = [*map(fp.MEDClassifier, PROTOTYPES), fp.KNeighborsClassifier(3)]


def labelled(count=90, width=60):
    """Each row has a column in common with every other, so that no distances nearly tie."""
    rows = table("text", count + 20, width).toarray()
    rows[:, :2] = np.random.default_rng(1).random((len(rows), 2)) / 9
    rows = scipy.sparse.csr_array(rows)
    return rows[:count], np.arange(count) % 3, rows[count:]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("metric", [*METRICS, "chebyshev", "seuclidean", "nan_euclidean"])
@pytest.mark.parametrize("prototype", PROTOTYPES)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_med(rng, prototype, metric, is_weighted):
    (X, y, queries), weights = labelled(200, 24), rng.integers(0, 3, 200) if is_weighted else None
    model = fp.MEDClassifier(prototype, metric=metric)
    sparse, dense = (clone(model).fit(rows, y, weights) for rows in (X, X.toarray()))
    sparse, asked = pickle.loads(pickle.dumps(sparse)), queries.toarray()
    distances = sparse.class_distances(queries)
    assert_close(distances, dense.class_distances(asked))
    assert_close(sparse.class_distances(asked), distances)
    assert_close(dense.class_distances(queries), distances)
    assert_close(sparse.class_prototypes(queries), dense.class_prototypes(asked))
    np.testing.assert_array_equal(sparse.predict(queries), distances.argmin(axis=1))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["text", "signs"])
@pytest.mark.parametrize("model", BY_DISTANCE, ids=repr)
def test_leave_one_out_equals_refitting(model, kind, metric):
    X, y = table(kind, 14), np.array([0, 1] * 6 + [2, 2])
    model = clone(model).set_params(metric=metric)
    expected = cross_val_predict(model, X, y, cv=LeaveOneOut())
    np.testing.assert_array_equal(fp.leave_one_out(model, X, y).predictions, expected)


@pytest.mark.parametrize("model", [fp.KNeighborsClassifier(), fp.MEDClassifier("k_nearest")])
def test_the_curve(model):
    X, y, _ = labelled()
    assert_same(*(fp.leave_one_out_curve(model, rows, y, [1, 4, 40]) for rows in (X, X.toarray())))


@pytest.mark.parametrize("model", classifiers()[5:], ids=repr)
def test_models_that_are_dense_by_nature_take_narrow_rows(model):
    X, y, queries = labelled(90, 24)
    sparse, dense = (clone(model).fit(rows, y) for rows in (X, X.toarray()))
    assert_close(sparse.class_distances(queries), dense.class_distances(queries.toarray()))
    assert_same(*([fp.leave_one_out(model, rows, y).predictions] for rows in (X, X.toarray())))


@pytest.mark.parametrize(
    ("model", "width", "advice"),
    [
        (fp.GaussianClassifier(), 10**5, 'Use covariance="diagonal"'),
        (fp.MICDClassifier("pooled"), 10**5, 'Use covariance="diagonal"'),
        (fp.MEDClassifier(metric="mahalanobis"), 10**5, "reduce the columns"),
        (fp.Whitener(), 10**5, "reduce the columns"),
        (fp.GaussianClassifier("diagonal"), 10**9, "Use kNN"),
        (fp.MEDClassifier(metric="chebyshev"), 10**9, "Use kNN"),
        (fp.CDWClassifier(), 10**13, "Use kNN"),
    ],
)
def test_and_refuse_wide_ones(model, width, advice):
    X, y, _ = labelled()
    with pytest.raises((ValueError, MemoryError), match=advice):
        model.fit(widened(X, width), y)


@pytest.mark.parametrize("dense_batch", [None, 0, 1])
def test_partial_fit(small_blocks, rng, dense_batch):
    (X, y, queries), weights = labelled(200), rng.integers(0, 3, 200)
    y, model = np.sort(y)[::-1], fp.MEDClassifier(metric="cosine")
    for at, span in enumerate([slice(100), slice(100, 170), slice(170, 200)]):
        rows = X[span].toarray() if at == dense_batch else X[span]
        model.partial_fit(rows, y[span], sample_weight=weights[span])
    whole = clone(model).fit(X.toarray(), y, weights)
    assert_close(model.means_, whole.means_)
    assert_close(model.class_distances(queries), whole.class_distances(queries.toarray()))


def test_the_linear_form_and_a_class_with_no_rows():
    X, y, queries = labelled()
    sparse, dense = (fp.MEDClassifier().partial_fit(rows, y, range(4)) for rows in (X, X.toarray()))
    assert_close(sparse.means_, dense.means_)
    assert_close(sparse.discriminants(queries), dense.discriminants(queries))
    assert_close(sparse.class_distances(queries), dense.class_distances(queries))
    assert_close(sparse.decision_boundary(0, 2)(queries), dense.decision_boundary(0, 2)(queries))


def test_a_mean_of_many_rows_keeps_the_digits_beside_an_offset():
    X, y = table("an offset", 20_000), np.arange(20_000) % 2
    sparse, dense = (fp.MEDClassifier().fit(rows, y) for rows in (X, X.toarray()))
    np.testing.assert_allclose(sparse.means_[:, 3], dense.means_[:, 3], rtol=1e-15)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("model", BY_DISTANCE, ids=repr)
def test_a_billion_columns(model, metric):
    (X, y, queries), model = labelled(), clone(model).set_params(metric=metric)
    wide = pickle.loads(pickle.dumps(clone(model).fit(widened(X, 10**9), y)))
    assert_same([wide.predict(widened(queries, 10**9))], [model.fit(X, y).predict(queries)])
    assert_same(*([fp.leave_one_out(model, rows, y)[0]] for rows in (X, widened(X, 10**9))))
    if hasattr(wide, "means_"):
        assert_close(wide.means_.data, model.means_[model.means_ != 0])


@pytest.mark.parametrize(
    "model",
    [
        fp.KNeighborsRegressor(weights="distance"),
        fp.RadiusNeighborsRegressor(1.3),
        fp.RadiusNeighborsClassifier(1.1, outlier_label=0),
        fp.KNeighborsTransformer(metric="cosine"),
        fp.RadiusNeighborsTransformer(radius=1.5, metric="manhattan"),
        fp.KNeighborsTransformer(metric="dice"),
    ],
    ids=repr,
)
def test_the_other_neighbours_estimators(model):
    def answer(rows, queries):
        fitted = clone(model).fit(rows, y)
        if hasattr(model, "predict"):
            return fitted.predict(queries)
        return fitted.transform(queries).toarray()

    X, y, queries = labelled()
    assert_close(answer(X, queries), answer(X.toarray(), queries.toarray()))


def in_blocks(rows, step):
    """Dask 2025.1 cannot concatenate sparse arrays, so each block is made from its row numbers."""
    numbers = da.arange(rows.shape[0], chunks=step)[:, None]
    chunks = numbers.chunks[0], (rows.shape[1],)
    return numbers.map_blocks(lambda at: rows[at.ravel()], chunks=chunks, meta=rows[:0])


@pytest.mark.parametrize("width", [60, 10**9])
@pytest.mark.parametrize("model", BY_DISTANCE, ids=repr)
def test_dask_classifiers(model, width):
    X, y, queries = labelled()
    X, queries, model = widened(X, width), widened(queries, width), clone(model)
    blocks, expected = (
        in_blocks(X, 25),
        model.set_params(metric="cosine").fit(X, y).predict(queries),
    )
    assert_same([fpd.classify(model, blocks, y, queries).compute()], [expected])
    assert_same([fpd.predict(model, in_blocks(queries, 7)).compute()], [expected])
    assert_same([fpd.leave_one_out(model, blocks, y)[0]], [fp.leave_one_out(model, X, y)[0]])


def test_dask_searches():
    X = table("flags", 90)
    expected = fp.nearest(None, X, 4, metric="cosine")
    cut_both_ways = da.from_array(X.toarray(), (40, 25)).map_blocks(scipy.sparse.csr_matrix)
    for blocks in in_blocks(X, 25), cut_both_ways:
        assert_same(dask.compute(*fpd.nearest(None, blocks, 4, metric="cosine")), expected)
        assert_same(dask.compute(fpd.within(X[:9], blocks, 1.5))[0], fp.within(X[:9], X, 1.5))
    X.data[-1] = np.nan
    with pytest.raises(ValueError, match=f"NaN.*row {X.tocoo().row[-1]}, column {X.indices[-1]}"):
        fpd.nearest(None, in_blocks(X, 25)).indices.compute()
