"""The 8-bit products of a whole tile, taken as matrix products.

Intel's matrix unit (AMX) multiplies 16 queries by 16 prototypes over 16 steps in one instruction.
It reads a panel as every other tile does, but wants each query's words side by side. So after its
biases a row panel has one *block* for each BLOCK_STEPS steps, of shape (TILE_HEIGHT, BLOCK_STEPS).

Without the unit, portable vector code takes the same sums from the same layout.
"""

from fastproto._jit.ir import I8, I32, Emitter, Pointer, Value, Variable, emitted
from fastproto._jit.target import LANES, PANEL, TARGET, TILE_ROWS, TILE_VECTORS
from fastproto._search.quantize.dots import add_int8_dots

TILE_HEIGHT = 2 * TILE_ROWS
BLOCK_STEPS = 16

# The unit has eight registers, which instructions name by number.
_SUMS = (0, 1, 2)
_QUERIES = 3
_PROTOTYPES = (4, 5, 6)
# What `ldtilecfg` reads, as words: palette 1, then 64 bytes in a row and 16 rows for each register.
_SHAPES = (1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, 0x10101010, 0x10101010, 0, 0)


def _address(e: Emitter, cells: Pointer) -> Value:
    return Value(e.builder, cells.view(I8).raw)


@emitted()
def open_unit(e: Emitter, is_wanted: Value, scratch: Pointer) -> None:
    """Shape this thread's registers. Other libraries shape them too, so each task does it anew."""
    if TARGET.has_matrix_unit:
        with e.when(is_wanted):
            for place, word in enumerate(_SHAPES):
                scratch.store(place, e.constant(word, I32))
            e.instruction("llvm.x86.ldtilecfg", _address(e, scratch))


@emitted()
def close_unit(e: Emitter, is_wanted: Value) -> None:
    """Let the registers go, or the system would save all 8 kB of them at each switch of threads."""
    if TARGET.has_matrix_unit:
        with e.when(is_wanted):
            e.instruction("llvm.x86.tilerelease")


def _move(e: Emitter, name: str, register: int, cells: Pointer, stride: int) -> None:
    """Load or store a register, whose rows are `stride` words apart in memory."""
    for end in (0, (TILE_HEIGHT - 1) * stride):  # These do nothing unless bounds are checked.
        cells.load(end, LANES)
    arguments = e.constant(register, I8), _address(e, cells), e.constant(4 * stride)
    e.instruction(f"llvm.x86.{name}", *arguments)


def _on_the_unit(e: Emitter, row_panel: Pointer, panel: Pointer, out: Pointer) -> None:
    for v, sums in enumerate(_SUMS):  # With no stride, every row gets the prototypes' biases.
        _move(e, "tileloadd64", sums, panel + v * LANES, 0)
    for step in e.loop(1, panel.shape[0], BLOCK_STEPS):
        _move(e, "tileloadd64", _QUERIES, row_panel.row(step), BLOCK_STEPS)
        # This load leaves the queries in the first-level cache, which panels would flood.
        for v, (sums, prototypes) in enumerate(zip(_SUMS, _PROTOTYPES, strict=True)):
            _move(e, "tileloaddt164", prototypes, panel.row(step) + v * LANES, PANEL)
            registers = (e.constant(each, I8) for each in (sums, _QUERIES, prototypes))
            e.instruction("llvm.x86.tdpbusd", *registers)
    for v, sums in enumerate(_SUMS):
        _move(e, "tilestored64", sums, out + v * LANES, PANEL)


def _portably(e: Emitter, row_panel: Pointer, panel: Pointer, out: Pointer) -> None:
    starts = [v * LANES for v in range(TILE_VECTORS)]
    for row in e.loop(0, TILE_HEIGHT):
        sums = [Variable(panel.load(start, LANES)) for start in starts]
        for block in e.loop(1, panel.shape[0], BLOCK_STEPS):
            for step in e.loop(0, BLOCK_STEPS):
                query = row_panel.row(block).load(row * BLOCK_STEPS + step).splat(LANES)
                for total, start in zip(sums, starts, strict=True):
                    prototypes = panel.row(block + step).load(start, LANES)
                    total.value = add_int8_dots(total.value, query, prototypes)
        for total, start in zip(sums, starts, strict=True):
            out.store(row * PANEL + start, total.value)


def emit_products(e: Emitter, row_panel: Pointer, panel: Pointer, out: Pointer) -> None:
    """Write a tile's sums to `out`, as (TILE_HEIGHT, PANEL). They lack the queries' biases."""
    (_on_the_unit if TARGET.has_matrix_unit else _portably)(e, row_panel, panel, out)
