"""The commonest columns as float32 panels, and the tile that adds them to a query's sums.

A *panel* is some consecutive prototypes, whose sums fit in registers. A query reads only those of a
panel's columns that it has itself. The commonest of them, the *prefix*, often weigh so little
that their length alone shows that no row of the panel can pass, and then they are not read.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numba import types

from fastproto._data.entries import Entries
from fastproto._jit import TUNING, Array
from fastproto._jit.compiling import BoolField, FloatField, IntField, inline
from fastproto._jit.ir import F32, F64, I32, I64, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.memory import CACHE_LINE, aligned_zeros
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import ceil_div
from fastproto._jit.target import LANES
from fastproto._search.engines.inverted.work import GREATEST_SIZE, LEAST_SIZE, Common, Terms, Work
from fastproto._sparse.lists import Lists, posted_value
from fastproto._sparse.overlap import INNER_PRODUCT, MANHATTAN

VECTORS = 4  # Their sums, and the bits that show which are touched, take half of 16 registers.
PANEL_ROWS = VECTORS * LANES
# No code is nearer zero, so that an entry always shows and no product underflows.
LEAST_CODE = 2.0**-60
_SAMPLED_PANELS = 32
_LISTS_AHEAD = 2
_PREFETCHED_WORDS = 64


class Span(NamedTuple):
    start: IntField
    stop: IntField


@inline
def length_for(kind: int, size: float) -> float:
    """A number that no value of a row of this size exceeds."""
    return size if kind in (MANHATTAN, INNER_PRODUCT) else math.sqrt(size)


@inline
def code_for(scaled: float) -> float:
    return math.copysign(min(max(abs(scaled), LEAST_CODE), 1.0), scaled)


@Kernel
def _fill_column(at: int, worker: int, kind: int, lists: Lists, common: Common) -> None:
    slot = common.slots[at]
    factor = 1 / length_for(kind, common.greatest_size)
    column = np.uint64(common.places[at])
    for posting in range(lists.starts[slot], lists.starts[slot + 1]):
        panel, lane = divmod(np.uint64(lists.postings[posting, 0]), np.uint64(PANEL_ROWS))
        common.panels[panel, column, lane] = code_for(
            posted_value(lists.postings, posting) * factor
        )


def _with_prefix(kind: int, common: Common, sizes: Array) -> Common:
    """Make a prefix of as many of the commonest columns as hold a small share of the rows' size."""
    panels, scaled = common.panels, sizes / common.greatest_size
    signs = np.sign(panels) if kind == MANHATTAN else panels
    total = np.square(scaled).sum() if kind == INNER_PRODUCT else scaled.sum()
    step = len(panels) // _SAMPLED_PANELS + 1
    held = step * np.einsum("scr,scr->c", panels[::step], signs[::step]).cumsum()
    count = int(np.searchsorted(held, TUNING.prefix_share * total))
    squares = np.einsum("scr,scr->sr", panels[:, :count], signs[:, :count])
    common.prefix_lengths[:] = np.sqrt(squares).ravel()
    return common._replace(n_in_prefix=count)


def common_columns(kind: int, rows: Entries, lists: Lists, workers: int) -> Common:
    """Pack the commonest columns. There are no panels if the rows' sizes are out of range."""
    assert rows.sizes is not None
    greatest = float(rows.sizes.max())
    lengths = np.diff(lists.starts)
    is_in_range = LEAST_SIZE <= greatest <= GREATEST_SIZE
    least = max(2, math.ceil(len(rows) * TUNING.common_share)) if is_in_range else len(rows) + 1
    slots = np.flatnonzero(lengths >= least).astype(np.int64)
    slots = slots[np.argsort(-lengths[slots], kind="stable")[: TUNING.most_common_columns]]
    places = np.argsort(slots).astype(np.int64)
    n_panels = ceil_div(len(rows), PANEL_ROWS) * is_in_range
    common = Common(
        slots=slots[places],
        places=places,
        n_in_prefix=0,
        least_length=least,
        panels=aligned_zeros((n_panels, len(slots), PANEL_ROWS), np.float32),
        biases=aligned_zeros((n_panels * PANEL_ROWS,), np.float32),
        prefix_lengths=aligned_zeros((n_panels * PANEL_ROWS,), np.float32),
        greatest_size=greatest if is_in_range else 0.0,
    )
    if not is_in_range:
        return common
    common.biases[: len(rows)] = np.maximum(rows.sizes / greatest, LEAST_CODE)
    _fill_column(len(slots), workers, kind, lists, common)
    return _with_prefix(kind, common, rows.sizes)


class Sweep(NamedTuple):
    """One query's way through a range. A pair passes if slope * bias - sign * sum <= intercept."""

    is_manhattan: BoolField
    first_term: IntField
    stop_term: IntField  # of the common columns that are not in the prefix
    first_in_prefix: IntField
    stop_in_prefix: IntField
    prefix_length: FloatField  # of the query's codes, rounded well up
    first_panel: IntField  # of the range
    sign: FloatField
    slope: FloatField
    intercept: FloatField


def _is_before(at: Variable, stop: Value) -> Value:
    return at.value < stop


def _term(is_manhattan: bool, x: Value, z: Value) -> Value:
    if not is_manhattan:
        return z * x
    return (z * (x > 0.0).choose(x.like(1.0), -1.0)).min(abs(x)).max(0.0)


@emitted(inline=False)
def add_lists(
    e: Emitter,
    work: Work,
    scratch: Any,
    is_manhattan: Value,
    entries: Span,
    rows: Span,
    factor: Value,
) -> None:
    """Add to the sums of a range of rows their postings in the lists of these entries.

    Each sum gets its lowest bit set, so that one which cancels still shows that its row is touched.
    """
    terms = work.terms
    postings = work.lists.postings
    sums = scratch.range_sums + rows.start * -1
    for manhattan in e.cases(is_manhattan, (False, True)):
        for entry in e.loop(entries.start, entries.stop):
            at, stop = Variable(terms.next.load(entry)), terms.stops.load(entry)
            x = terms.values.load(entry) * (1.0 if manhattan else factor)
            ahead = terms.next.load((entry + _LISTS_AHEAD).min(entries.stop - 1))
            for offset in range(0, _PREFETCHED_WORDS, CACHE_LINE // 4):
                (postings + (ahead * 3 + offset)).prefetch()
            with e.repeat(functools.partial(_is_before, at, stop)):
                posting = postings + at.value * 3
                (posting + _PREFETCHED_WORDS).prefetch()
                row = posting.load().to(I64)
                with e.when(row >= rows.stop, likely=False):
                    e.leave_loop()
                added = _term(manhattan, x, (posting + 1).view(F64).load())
                # Many Manhattan terms are 0. A sum of the lowest bit alone is subnormal, and slow.
                if manhattan:
                    added = (added * factor).max(LEAST_CODE)
                # As vectors, so that the bit is set without a move to an integer register.
                total = (sums.load(row) + added.to(F32)).splat(4)
                sums.store(row, (total.view(I32) | 1).view(F32).pick([0]))
                at.value = at.value + 1
            terms.next.store(entry, at.value)


class _PanelSums:
    """A panel's sums in registers, and which of its rows have been touched."""

    def __init__(self, e: Emitter, sums: Pointer) -> None:
        self._e = e
        self._offsets = range(0, PANEL_ROWS, LANES)
        self.totals = [Variable(sums.load(at, LANES)) for at in self._offsets]
        self.touches = [Variable(total.value.view(I32)) for total in self.totals]
        sums.store(0, e.constant(0.0, F32, PANEL_ROWS))

    def add(
        self, is_manhattan: bool, terms: Terms, first: Value, stop: Value, panel: Pointer
    ) -> None:
        for entry in self._e.loop(first, stop):
            column = panel + terms.offsets.load(entry)
            code = terms.codes.load(entry)
            for at, total, touch in zip(self._offsets, self.totals, self.touches, strict=True):
                codes = column.load(at, LANES)
                so_far = total.value
                total.value = (
                    so_far + _term(True, code, codes)
                    if is_manhattan
                    else so_far.plus_product(codes, code)
                )
                touch.value = touch.value | codes.view(I32)

    def keys(self, sweep: Sweep, biases: Pointer) -> list[Value]:
        slope = sweep.slope.to(F32)
        minus_sign = (sweep.sign * -1.0).to(F32)
        return [
            (biases.load(at, LANES) * slope).plus_product(total.value, minus_sign)
            for at, total in zip(self._offsets, self.totals, strict=True)
        ]


@emitted(types.int64, inline=False)
def sweep_panels(
    e: Emitter, sweep: Sweep, work: Work, scratch: Any, first: Value, stop: Value
) -> Value:
    """Finish and clear the sums of these panels, until one has a pair that passes.

    Returns that panel, whose sums and masks it stores, or `stop` if there is none.
    """
    common = work.common
    intercept = sweep.intercept.to(F32)
    minus_length = (sweep.prefix_length * -1.0).to(F32)
    for is_manhattan in e.cases(sweep.is_manhattan, (False, True)):
        for panel in e.loop(first, stop):
            offset_in_range = (panel - sweep.first_panel) * PANEL_ROWS
            codes = common.panels.row(panel)
            biases = common.biases + panel * PANEL_ROWS
            lengths = common.prefix_lengths + panel * PANEL_ROWS
            sums = _PanelSums(e, scratch.range_sums + offset_in_range)
            sums.add(is_manhattan, work.terms, sweep.first_term, sweep.stop_term, codes)
            best_keys = (
                key.plus_product(lengths.load(vector * LANES, LANES), minus_length)
                for vector, key in enumerate(sums.keys(sweep, biases))
            )
            with e.when((functools.reduce(Value.min, best_keys) <= intercept).any()):
                sums.add(
                    is_manhattan, work.terms, sweep.first_in_prefix, sweep.stop_in_prefix, codes
                )
                masks = [
                    (key <= intercept) & ~touch.value.equals(0)
                    for key, touch in zip(sums.keys(sweep, biases), sums.touches, strict=True)
                ]
                with e.when(functools.reduce(operator.or_, masks).any(), likely=False):
                    for vector, (mask, total) in enumerate(zip(masks, sums.totals, strict=True)):
                        scratch.passed_lanes.store(vector, mask.bitmask())
                        scratch.passed_sums.store(vector * LANES, total.value)
                    e.return_early(panel)
    return stop
