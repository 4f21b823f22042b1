"""An outlier, a distant group or a far query sets neither precision nor cost for the rest."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, directly, metric_options, planned

import fastproto as fp
from fastproto import reference
from fastproto._jit import tuning
from fastproto._search import divider
from fastproto._search.boxes import Box, floors_from
from fastproto._search.engines import ENGINES_BY_NAME


@pytest.fixture(autouse=True)
def _always_looks(monkeypatch):
    monkeypatch.setattr(divider, "_MOST_SAMPLING_SHARE", np.inf)
    with tuning.override(fused_seconds=0, kept_fused_seconds=0):
        yield


def undivided(call, *arguments, **options):
    """The result of the engine with no screen, on all the rows at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(divider, "_FEWEST_ROWS", np.inf)
        return directly(call, *arguments, **options)


def pairs_searched(plans):
    return sum(plan.prototypes * plan.queries for plan in plans)


@pytest.mark.parametrize(("width", "name"), [(3, None), (24, "int16"), (24, "float32")])
@pytest.mark.parametrize("value", [1e30, 9.97e36, -1e150])
def test_one_fill_value_is_searched_apart(rng, width, name, value):
    rows = rng.normal(size=(6000, width))
    rows[7, 1] = value
    with fp.use_engine(name), tuning.override(step_seconds=0.01), fp.record_plans() as plans:
        found = fp.nearest(None, rows, 3)
    assert_same(found, undivided(fp.nearest, None, rows, 3))
    main = max(plans, key=lambda plan: plan.prototypes * (plan.queries - plan.given_up))
    assert main.prototypes == 5999 and main.given_up < 60
    assert ENGINES_BY_NAME[main.engine].has_screen


def test_distant_groups_never_meet(rng):
    rows = rng.normal(size=(6000, 3)) + 1e6 * (np.arange(6000) % 3)[:, None]
    assert pairs_searched(planned(fp.nearest, None, rows, 5)) == 3 * 2000**2


def test_ordinary_rows_stay_together(rng):
    for rows in rng.random((5000, 1)), rng.lognormal(size=(5000, 4)), rng.normal(size=(5000, 30)):
        assert planned(fp.nearest, rows[:500], rows, 5)[0].prototypes == 5000


@given(
    seed=st.integers(0, 2**32),
    width=st.sampled_from([2, 9]),
    k=st.sampled_from([1, 7, 700]),
    shift=st.sampled_from([3e4, 1e9, 1e30, 1e140]),
    metric=st.sampled_from(["euclidean", "sqeuclidean", "p=0.5", "manhattan", "inner_product"]),
    call=st.sampled_from(["nearest", "furthest", "within"]),
    is_self=st.booleans(),
)
def test_regions_change_no_result(seed, width, k, shift, metric, call, is_self):
    random = np.random.default_rng(seed)
    rows = random.normal(size=(1400, width))
    rows[random.random(1400) < 0.4, 0] += shift
    rows[random.choice(1400, 5), random.integers(0, width, 5)] = shift * random.normal(size=5)
    queries = None if is_self else np.concatenate([rows[:50] + 0.1, (rows[:50] + rows[50:100]) / 2])
    options = metric_options(metric, width)
    amount = k if call != "within" else 0.5
    expected = undivided(getattr(fp, call), queries, rows, amount, **options)
    index = fp.PrototypeIndex(rows, **options)
    with fp.record_plans() as plans:
        for _ in range(2):  # The second call finds the regions ready.
            assert_same(getattr(index, call)(queries, amount), expected)
    assert plans[-1].prototypes < 1400


@given(seed=st.integers(0, 2**32), metric=st.sampled_from(["sqeuclidean", "p=0.5", "p=inf,w"]))
def test_a_gap_bounds_every_distance(seed, metric):
    random = np.random.default_rng(seed)
    rows, queries = random.normal(size=(2, 20, 4)) * 10.0 ** random.integers(-160, 100, (2, 1, 1))
    options = metric_options(metric, 4)
    fitted = fp.PrototypeIndex(rows, **options)._snapshot.schema.metric
    floors = floors_from(Box.around([rows], fitted.norm.scale, 1).gaps(queries, 1), fitted)
    assert (floors <= np.array(reference.nearest(queries, rows, 1, **options)[0])[:, 0]).all()


@given(
    seed=st.integers(0, 2**32),
    engine=st.sampled_from(["float32", "int16", "int8", "narrow", "tree", "clusters"]),
    width=st.sampled_from([1, 3, 40]),
    k=st.sampled_from([1, 20]),
    how_far=st.sampled_from([100, 1e4, 1e7]),
    scale=st.sampled_from([1e-60, 1, 1e60]),
    offset=st.sampled_from([0, 1e9]),
    metric=st.sampled_from(["euclidean", "sqeuclidean", "seuclidean"]),
    search=st.sampled_from([fp.nearest, fp.furthest]),
)
def test_the_screen_for_far_queries_drops_no_neighbour(
    seed, engine, width, k, how_far, scale, offset, metric, search
):
    random = np.random.default_rng(seed)
    rows, queries = random.normal(size=(1100, width)), random.normal(size=(100, width))
    queries[:90] *= how_far
    rows, queries = (rows + offset) * scale, (queries + offset) * scale
    options = metric_options(metric, width)
    with fp.use_engine(engine), fp.record_plans() as plans:
        found = search(queries, rows, k, **options)
    assert_same(found, undivided(search, queries, rows, k, **options))
    assert 32 <= plans[0].queries <= 90


def test_integer_codes_serve_far_queries(rng):
    rows, queries = rng.normal(size=(5000, 32)), 1e4 * rng.normal(size=(300, 32))
    with fp.use_engine("int16"):
        (plan,) = planned(fp.nearest, queries, rows, 10)
    assert (plan.engine, plan.given_up) == ("int16", 0)
    radii = fp.nearest(queries, rows, 10).distances[:, -1]
    assert (fp.count_within(queries, rows, radii) == 10).all()


def test_an_index_that_drifts_has_few_segments(rng):
    batches = [rng.normal(size=(300, 4)) + [1e5 * day, 0, 0, 0] for day in range(100)]
    with tuning.override(small_segment_bytes=1000):
        index = fp.PrototypeIndex(batches[0])
        for batch in batches[1:]:
            index.add(batch)
        assert len(index._snapshot.parts) <= 4
        rows = np.concatenate(batches)
        assert_same(index.nearest(rows[::97], 3), undivided(fp.nearest, rows[::97], rows, 3))
