"""Data chosen to break each screen's bound. The direct engine, which has none, is the judge."""

import numba
import numpy as np
import pytest
from hard_data import HARD
from hypothesis import given
from hypothesis import strategies as st
from support import (
    NORM_ENGINES,
    PROCESSORS,
    SERVED,
    STREAM_VARIANTS,
    assert_same,
    directly,
    metric_options,
    only_engine,
)

import fastproto as fp
from fastproto._jit import tuning
from fastproto._jit.target import LANES
from fastproto._metrics.minkowski import Minkowski
from fastproto._search.engines.projection import engine as projection
from fastproto._search.engines.projection.basis import Basis
from fastproto._search.engines.projection.projector import Projector
from fastproto._search.quantize import operations as rough_power
from fastproto._search.quantize.dots import byte_squares
from fastproto._search.quantize.tiles import tile_for

SCREENS = [name for name in NORM_ENGINES if name != "direct"]


def agrees_with_direct(search, *arguments, **options):
    assert_same(search(*arguments, **options), directly(search, *arguments, **options))


def may_decline(name, rows, options):
    """Whether the rows are beyond what this engine's codes can be scaled to."""
    if name in ("float32", "tree"):
        return False
    size = np.abs(rows).max()
    return not 1e-90 < size < 1e90 and options["metric"] != "cosine"


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("kind", HARD)
@given(
    data=st.data(),
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 2, 3, 8, 17, 40, 130]),
    # Up to 32, thresholds are primed. Past 64, the best keys are no longer kept sorted.
    k=st.sampled_from([1, 3, 17, 40, 64, 65, 150, 299]),
    scale=st.sampled_from([1, 1, 1e-160, 1e-30, 1e30, 1e100]),
    stretch=st.sampled_from([None, 1, 1, 1.5, 40, 1e12]),
    search=st.sampled_from([fp.nearest, fp.furthest]),
    tuned=st.fixed_dictionaries(
        {
            "symmetric": st.booleans(),
            "gives_up": st.booleans(),
            "streams_integers": st.booleans(),
            "stream_variant": st.sampled_from(STREAM_VARIANTS),
            "plan_for": st.sampled_from(list(PROCESSORS.values())),
        }
    ),
)
def test_no_screen_drops_a_neighbour(
    name, kind, data, seed, width, k, scale, stretch, search, tuned
):
    search = fp.nearest if name == "clusters" else search
    metric = data.draw(st.just("euclidean") | st.sampled_from(SERVED[name]))
    rows = HARD[kind](np.random.default_rng(seed), (310, width)) * scale
    queries, options = (
        None if stretch is None else rows[:10] * stretch,
        metric_options(metric, width),
    )
    with tuning.override(**tuned), fp.use_engine(name), fp.record_plans() as plans:
        agrees_with_direct(search, queries, rows[10:], k, **options)
    assert plans[0].engine == name or may_decline(name, rows, options)


@pytest.mark.parametrize("processor", ["AVX2", "AVX-512 VNNI"])
@pytest.mark.parametrize("kind", ["low rank", "shell", "ties", "bytes", "outliers", "mixed units"])
def test_a_tile_that_stops_after_the_prefix_drops_no_neighbour(rng, monkeypatch, kind, processor):
    def spy(encoding, furthest):
        rest_steps.add((tile := tile_for(encoding, furthest)).rest_step)
        return tile

    rest_steps = set()
    monkeypatch.setattr("fastproto._search.engines.scan.packed.tile_for", spy)
    for width, k in (170, 1), (330, 9):
        rows = HARD[kind](rng, (5000 if kind == "low rank" else 700, width))
        with only_engine("projection"), tuning.override(plan_for=PROCESSORS[processor]):
            monkeypatch.setattr(projection, "_RANKS", (63 if width == 170 else 127,))
            agrees_with_direct(fp.nearest, rows[:200], rows[150:], k)
    assert len(rest_steps) == 2
    assert all(rest_steps)


@pytest.mark.parametrize("processor", ["AVX2", "AVX-512 VNNI", "AMX"])
@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_a_projection_allows_for_its_codes_rounding(rng, search, processor):
    """The projection loses nothing here, and neighbours are closer together than codes are."""
    rows = rng.random((6000, 2)) @ rng.normal(size=(2, 170))
    rows[:3] *= 4
    with only_engine("projection"), tuning.override(plan_for=PROCESSORS[processor]):
        agrees_with_direct(search, rows[5700:], rows[:5700], 5)


@pytest.mark.parametrize("engine", ["matrix"], indirect=True)
@pytest.mark.parametrize("width", [63, 64, 65, 128, 129])
def test_blocks_of_every_fill_and_sweeps_that_stop_often(rng, engine, width):
    rows = rng.normal(size=(700, width))
    for n_queries, panel_bytes in (1, 2**17), (15, 1), (17, 20_000), (40, 2**17):
        with tuning.override(panel_bytes=panel_bytes):
            for search in (fp.nearest, fp.furthest):
                agrees_with_direct(search, rows[:n_queries], rows[40:], 2)


@pytest.mark.parametrize("in_integers", [False, True])
def test_a_projection_is_within_its_stated_error(in_integers):
    """At this width, every 16-bit cell of these rows is rounded up by very nearly a half."""
    width = max(range(300, 900), key=lambda d: round(32_000 / d**0.5) - 32_000 / d**0.5)
    basis = Basis(np.zeros(width), 1.0, np.full((1, width), width**-0.5))
    lengths = np.array([1.0, 3.7, 1e9, 1e-9, 1e-25, 1e-42, 0.0])
    projector = Projector(Minkowski(width).norm, basis, False, 0, in_integers)
    vectors, errors, _ = projector(lengths[:, None] * basis.directions, 1)
    excess = np.abs(vectors[:, 0]) - lengths
    assert (np.abs(excess) <= errors).all()
    assert (excess[:4] > 0.9 * errors[:4]).all() == in_integers


@pytest.mark.parametrize("engine", SCREENS, indirect=True)
@pytest.mark.parametrize("width", [5_000, 70_000])
@pytest.mark.parametrize("kind", ["bytes", "one sign"])
def test_wide_rows_do_not_overflow_a_sum(rng, engine, kind, width):
    rows = HARD[kind](rng, (40, width))
    for search in (fp.nearest, fp.furthest):
        agrees_with_direct(search, rows[:7], rows[3:], 3)


@pytest.mark.parametrize("name", SCREENS)
@pytest.mark.parametrize("width", [1000, 4411])
@pytest.mark.parametrize("search", [fp.nearest, fp.furthest])
def test_wide_queries_at_every_distance(name, width, search):
    """Each query is twice as far out as the last, so some are just within a screen's limit."""
    search = fp.nearest if name == "clusters" else search
    random = np.random.default_rng(0)
    rows, queries = random.random((40, width)), random.random((24, width))
    queries *= np.ldexp(1.0, np.arange(6, 30))[:, None]
    for metric in {"euclidean", "manhattan", "chebyshev", "p=3"} & set(SERVED[name]):
        with only_engine(name):
            agrees_with_direct(search, queries, rows, 10, **metric_options(metric, width))


@pytest.mark.parametrize("name", SCREENS)
@given(
    data=st.data(),
    seed=st.integers(0, 2**32),
    width=st.sampled_from([1, 5, 300]),
    exponents=st.tuples(*[st.sampled_from([-320, -300, -155, -40, 0, 19, 38, 150, 295])] * 2),
    search=st.sampled_from([fp.nearest, fp.furthest]),
    gives_up=st.booleans(),
)
def test_any_two_magnitudes(name, data, seed, width, exponents, search, gives_up):
    random, metric = np.random.default_rng(seed), data.draw(st.sampled_from(SERVED[name]))
    queries, rows = (
        random.normal(size=(n, width)) * 10.0**e for n, e in zip((9, 99), exponents, strict=True)
    )
    options = metric_options(metric, width)
    with fp.use_engine(name), tuning.override(gives_up=gives_up):
        try:
            expected = directly(search, queries, rows, 4, **options)
        except ValueError:
            with pytest.raises(ValueError, match="too large|range"):
                search(queries, rows, 4, **options)
        else:
            assert_same(search(queries, rows, 4, **options), expected)


@pytest.mark.parametrize(
    ("terms", "limit", "exact"),
    [
        (rough_power.LOG_TERMS, rough_power.LOG_ERROR, lambda f, bow: f + bow - np.log2(1 + f)),
        (rough_power.EXP_TERMS, rough_power.EXP_ERROR, lambda f, bow: np.log2(1 + f - bow) - f),
    ],
)
def test_the_rough_power_keeps_its_stated_error_for_every_mantissa(terms, limit, exact):
    f = np.arange(2**23) / 2**23
    assert np.abs(exact(f, f * (1 - f) * (terms[0] + terms[1] * f))).max() < limit


def test_byte_squares_takes_every_cell_as_unsigned_and_leaves_out_the_bias(rng):
    squares = numba.njit(lambda codes, i, j: byte_squares(codes, i, codes, j))
    for n_vectors in (1, 2, 13):
        cells = rng.integers(0, 256, (4, 4 * LANES * n_vectors), dtype=np.uint8)
        cells[0], cells[1] = 0, 255
        for i, j in np.ndindex(4, 4):
            expected = np.sum((cells[i, 4:].astype(int) - cells[j, 4:]) ** 2)
            assert squares(cells.view(np.int32)[:, :, None], i, j) == expected
