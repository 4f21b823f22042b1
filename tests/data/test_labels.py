"""Distinct labels stay distinct, and equal ones meet, whatever their types."""

import datetime
import decimal
import enum
import uuid

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import classifiers, column, composite_classifiers

import fastproto as fp
from fastproto import distributed as fpd
from fastproto._data.joining import joined_labels
from fastproto._data.labels import are_equal, as_labels, places_in, union_of_classes


class Label(str, enum.Enum):  # noqa: UP042
    CAT = "cat"
    DOG = "dog"


KINDS = {
    "enumeration": [*Label],
    "trailing NUL": ["a", "a\0"],
    "UUID": [uuid.UUID(int=1), uuid.UUID(int=2)],
    "interval": [*pd.cut([1, 9], 2)],
    "period": [*pd.period_range("2020", periods=2, freq="M")],
    "time zone": [*pd.date_range("2020", periods=2, tz="Asia/Tokyo")],
    "date": [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
    "fraction": [0.5, 1.5],
    "decimal": [decimal.Decimal("0.1"), decimal.Decimal("0.10000000000000000001")],
    "bytes": [b"a", b"b"],
    "beyond 64 bits": [2**70, 2**70 + 1],
    "integer beside float": [float(2**53), 2**53 + 1],
}
BIG = 1800000000000000001


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "model",
    [*classifiers()[::2], *composite_classifiers(), fp.RadiusNeighborsClassifier(2)],
    ids=repr,
)
def test_score_takes_every_label_that_fit_does(rng, model, kind):
    first, second = KINDS[kind]
    X, y = np.repeat([[0, 0], [9, 9]], 6, axis=0) + rng.random((12, 2)), [first] * 6 + [second] * 6
    assert model.fit(X, y).classes_.tolist() == [first, second]
    assert model.score(X, y) == model.score(X, pd.Series(y, dtype=object)) == 1
    assert model.score(X, [first] * 12, sample_weight=[3] * 6 + [1] * 6) == 0.75


def test_score_refuses_labels_of_another_kind():
    with pytest.raises(ValueError, match="y and in the model"):
        fp.MEDClassifier().fit([[0], [1]], ["0", "1"]).score([[0], [1]], [0, 1])


@pytest.mark.parametrize(
    "labels", [[frozenset(each) for each in "abc"] * 20, ["a", b"a"] * 30, [1, "1"] * 30]
)
def test_labels_that_have_no_order_are_refused(labels):
    X = np.arange(60)[:, None]
    for call in (fp.MEDClassifier().fit, fp.PrototypeIndex, fp.condense):
        with pytest.raises(TypeError, match="cannot be sorted"):
            call(X, labels)
    with pytest.raises(TypeError, match="groups cannot be sorted"):
        fp.leave_one_out(fp.MEDClassifier(), X, X[:, 0] % 2, labels)


_EDGES = [0, 2**8, 2**24, 2**31, 2**53, BIG, 2**63, 2**64]
_INTEGERS = st.builds(
    lambda edge, step, sign: sign * (edge + step),
    st.sampled_from(_EDGES),
    st.integers(-2, 2),
    st.sampled_from([1, 1, 1, -1]),
)
_TYPES = [np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float32, np.float64]


def _holds(dtype, value):
    if np.issubdtype(dtype, np.floating):
        return int(dtype(value)) == value
    return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


@st.composite
def held_integers(draw):
    """Some integers, and a container that holds them exactly."""
    values = draw(st.lists(_INTEGERS, min_size=1, max_size=4))
    arrays = [np.array(values, dtype) for dtype in _TYPES if all(_holds(dtype, v) for v in values)]
    scalars = [
        draw(st.sampled_from([int, *(t for t in _TYPES if _holds(t, v))]))(v) for v in values
    ]
    tables = [make(each) for each in arrays[:2] for make in (pd.Series, pl.Series, pa.array)]
    forms = [values, scalars, np.array(scalars, object), *arrays, *tables]
    return values, forms[draw(st.integers(0, len(forms) - 1))]


@given(held_integers(), held_integers())
def test_labels_are_equal_exactly_where_python_says(first, second):
    (mine, my_form), (theirs, their_form) = first, second
    a, b = as_labels(my_form, len(mine), "a"), as_labels(their_form, len(theirs), "b")
    assert np.asarray(a).tolist() == mine
    assert union_of_classes(a.classes, b.classes).tolist() == sorted({*mine, *theirs})
    known = sorted(set(mine))
    expected = [known.index(each) if each in known else -1 for each in theirs]
    assert places_in(a.classes, np.asarray(b)).tolist() == expected
    assert are_equal(np.asarray(a)[:, None], np.asarray(b)).tolist() == [
        [x == z for z in theirs] for x in mine
    ]


@given(held_integers(), held_integers())
def test_every_call_agrees_where_two_arrays_of_labels_meet(first, second):
    (mine, my_form), (theirs, their_form) = first, second
    labels = mine + theirs
    X = np.arange(len(labels))[:, None]
    old, new = X[: len(mine)], X[len(mine) :]

    knn = fp.KNeighborsClassifier(1).partial_fit(old, my_form).partial_fit(new, their_form)
    assert knn.predict(X).tolist() == labels
    assert knn.score(new, their_form) == 1
    means = fp.MEDClassifier().partial_fit(old, my_form).partial_fit(new, their_form).means_
    expected = [np.mean([at for at in X if labels[at[0]] == c]) for c in sorted(set(labels))]
    np.testing.assert_allclose(means[:, 0], expected)

    index = fp.PrototypeIndex(old, my_form)
    counts = [mine.count(each) for each in theirs]
    assert index.count_within(new, 99, same_label=their_form).tolist() == counts
    index.add(new, their_form)
    counts = [len(labels) - labels.count(each) for each in mine]
    assert index.count_within(old, 99, other_label=my_form).tolist() == counts


def test_large_identifiers_as_uint64_and_then_as_python_integers():
    ids = [BIG, BIG + 1, BIG + 2]
    X, held = column(0, 1, 2), np.array(ids, np.uint64)
    assert fp.PrototypeIndex(X, held).nearest(X[::-1], same_label=ids).indices.tolist() == [
        [0],
        [1],
        [2],
    ]
    model = fp.MEDClassifier().partial_fit(X, held, classes=ids).partial_fit(X + 2, ids)
    assert model.means_.tolist() == [[1], [2], [3]]
    assert model.decision_boundary(BIG + 1, BIG + 2).point.tolist() == [2.5]
    assert fp.leave_one_out(fp.MEDClassifier(), X, [0, 0, 1], groups=held).folds == 3
    found = fpd.classify(fp.KNeighborsClassifier(1), da.from_array(X, 1), da.from_array(held, 1), X)
    assert found.compute().tolist() == ids
    radius = fp.RadiusNeighborsClassifier(0.1, outlier_label=BIG + 1).fit(X, held)
    assert radius.predict([[9], [2]]).tolist() == ids[1:]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_of_labels_keep_their_own_values(frame):
    y = frame({"id": [BIG, BIG + 1], "size": [0.5, 0.5]})
    predicted = fp.KNeighborsClassifier(1).fit([[0], [1]], y).predict([[0], [1]])
    assert predicted.tolist() == [[BIG, 0.5], [BIG + 1, 0.5]]


def test_dates_meet_across_units_and_types():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    index = fp.PrototypeIndex([[0], [1]], days)
    for label in (np.datetime64("2020-01-02"), pd.Timestamp("2020-01-02")):
        assert index.nearest([[0]], same_label=[label]).indices.tolist() == [[1]]


@given(
    batches=st.lists(st.lists(st.text("ab", max_size=4), min_size=1, max_size=9), min_size=1),
    dtypes=st.lists(st.sampled_from([str, object]), min_size=1),
)
def test_joining_text_labels_is_numbering_them_all_at_once(batches, dtypes):
    each = [np.array(batch, dtypes[at % len(dtypes)]) for at, batch in enumerate(batches)]
    joined = joined_labels([as_labels(labels, len(labels), "y") for labels in each])
    whole = [label for batch in batches for label in batch]
    assert joined.classes.tolist() == sorted(set(whole))
    assert np.asarray(joined).tolist() == whole
