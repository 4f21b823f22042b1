"""A small language for explicit vector code: Python operators here emit LLVM instructions.

An `@emitted` function runs once, at compile time. Its Python loops and lists unroll into
registers; `Emitter.loop` and `Emitter.when` make the loops and branches that run later.
No instruction carries a fast-math flag, so LLVM keeps the order of every operation.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastproto._jit import compat, faults

F32, F64 = ir.FloatType(), ir.DoubleType()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
Type = Any
Choice = TypeVar("Choice", bound=int)


def _vector(element: Type, lanes: int) -> Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _width(element: Type) -> int:
    return 32 if element == F32 else 64 if element == F64 else element.width


def _arithmetic(integer: str, real: str = "") -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        instruction = getattr(self.builder, real if self.is_real else integer)
        return self._new(instruction(*self._operands(other)))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Value | float], Value]:
    def apply(self: Value, other: Value | float) -> Value:
        compare = self.builder.fcmp_ordered if self.is_real else self.builder.icmp_signed
        return self._new(compare(symbol, *self._operands(other)))

    return apply


class Value:
    """A scalar or a vector. Integers are signed unless a method says otherwise."""

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder = builder
        self.raw = raw
        self.lanes: int = getattr(raw.type, "count", 1)
        self.element: Type = getattr(raw.type, "element", raw.type)
        self.is_real = self.element in (F32, F64)

    def _new(self, raw: Any) -> Value:
        return Value(self.builder, raw)

    def _operands(self, other: Value | float) -> tuple[Any, Any]:
        """This value and another, as the two sides of one instruction.

        An int32 beside an int64 is widened, since NumPy 1's default integer is int32 on Windows.
        """
        left, right = self, self.like(other)
        if {left.element, right.element} == {I32, I64}:
            left, right = left.to(I64), right.to(I64)
        return left.raw, right.raw

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __truediv__ = _arithmetic("sdiv", "fdiv")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until run time: use Emitter.when")

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return self.overloaded("llvm.fabs") if self.is_real else self.max(self.like(0) - self)

    def like(self, other: Value | float) -> Value:
        """`other` with this value's lanes and, if it is a Python number, its type."""
        if not isinstance(other, Value):
            other = self._new(self.element(other))
        return other if other.lanes == self.lanes else other.splat(self.lanes)

    def call(self, name: str, *others: Value) -> Value:
        """Call an LLVM intrinsic that returns this value's type."""
        return call(name, self.raw.type, self, *others)

    def assembly(self, text: str, constraints: str, *others: Value) -> Value:
        """One instruction that LLVM must leave as it is. Its result has this value's type."""
        operands = [each.raw for each in (self, *others)]
        signature = ir.FunctionType(self.raw.type, [each.type for each in operands])
        instruction = ir.InlineAsm(signature, text, constraints)
        return self._new(self.builder.call(instruction, operands, attrs=("readnone", "nounwind")))

    def overloaded(self, name: str, *others: Value) -> Value:
        """Call an LLVM intrinsic whose name ends in its type, such as `llvm.sqrt.v4f64`."""
        prefix = f"v{self.lanes}" if self.lanes > 1 else ""
        letter = "f" if self.is_real else "i"
        return self.call(f"{name}.{prefix}{letter}{_width(self.element)}", *others)

    def plus_product(self, left: Value, right: Value | float) -> Value:
        """self + left * right, fused where the processor can."""
        return left.overloaded("llvm.fmuladd", left.like(right), self)

    def sqrt(self) -> Value:
        return self.overloaded("llvm.sqrt")

    def choose(self, if_true: Value, if_false: Value | float) -> Value:
        """`np.where(self, if_true, if_false)`."""
        return self._new(self.builder.select(self.raw, *if_true._operands(if_false)))

    def min(self, other: Value | float) -> Value:
        return (self < other).choose(self, other)

    def max(self, other: Value | float) -> Value:
        return (self > other).choose(self, other)

    def to(self, element: Type, *, unsigned: bool = False) -> Value:
        """Convert each lane; reals become integers by truncation."""
        if element == self.element:
            return self
        wider = _width(element) > _width(self.element)
        if element not in (F32, F64):
            extend = "zext" if unsigned else "sext"
            name = "fptosi" if self.is_real else extend if wider else "trunc"
        elif self.is_real:
            name = "fpext" if wider else "fptrunc"
        else:
            name = "uitofp" if unsigned else "sitofp"
        return self._new(getattr(self.builder, name)(self.raw, _vector(element, self.lanes)))

    def from_half(self, natively: bool) -> Value:
        """The float32 values of finite float16 ones, whose bits are in these 16-bit lanes."""
        if natively:  # Without an instruction for it, LLVM would call a library that may be absent.
            halves = self.builder.bitcast(self.raw, _vector(ir.HalfType(), self.lanes))
            return self._new(self.builder.fpext(halves, _vector(F32, self.lanes)))
        bits = self.to(I32)
        magnitude = bits & 0x7FFF
        exponent_gap = 127 - 15
        normal = (magnitude << 13) + (exponent_gap << 23)
        subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
        return ((magnitude < 0x400).choose(subnormal, normal) | bits & -(2**31)).view(F32)

    def view(self, element: Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes * _width(self.element) // _width(element)
        return self._new(self.builder.bitcast(self.raw, _vector(element, lanes)))

    def bitmask(self) -> Value:
        """A comparison's lanes as the low bits of an int64."""
        return self.view(ir.IntType(self.lanes)).to(I64, unsigned=True)

    def any(self) -> Value:
        return ~self.bitmask().equals(0)

    def count_ones(self) -> Value:
        return self.overloaded("llvm.ctpop")

    def splat(self, lanes: int) -> Value:
        """This scalar in every lane of a vector."""
        if lanes == 1:
            return self
        empty = ir.Constant(ir.VectorType(self.element, 1), None)
        single = self.builder.insert_element(empty, self.raw, I32(0))
        mask = ir.Constant(ir.VectorType(I32, lanes), None)
        return self._new(self.builder.shuffle_vector(single, single, mask))

    def pick(self, lanes: Sequence[int]) -> Value:
        """`self[lanes]`."""
        if len(lanes) == 1:
            return self._new(self.builder.extract_element(self.raw, I32(lanes[0])))
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self._new(self.builder.shuffle_vector(self.raw, self.raw, mask))

    def joined(self, other: Value) -> Value:
        """This vector's lanes, then the other's."""
        mask = ir.Constant(ir.VectorType(I32, 2 * self.lanes), list(range(2 * self.lanes)))
        return self._new(self.builder.shuffle_vector(self.raw, other.raw, mask))

    @staticmethod
    def concatenate(pieces: Sequence[Value]) -> Value:
        """One vector from a power of two of scalars, or of vectors that are alike."""
        first = pieces[0]
        half = len(pieces) // 2
        if not half:
            return first
        if first.lanes > 1:
            return Value.concatenate(pieces[:half]).joined(Value.concatenate(pieces[half:]))
        vector = ir.Constant(ir.VectorType(first.element, len(pieces)), None)
        for lane, piece in enumerate(pieces):
            vector = first.builder.insert_element(vector, piece.raw, I32(lane))
        return first._new(vector)

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine the two halves until `lanes` are left."""
        if self.lanes == lanes:
            return self
        half = self.lanes // 2
        halves = self.pick(range(half)), self.pick(range(half, self.lanes))
        return combine(*halves).fold(combine, lanes)


def call(name: str, result: Type, *arguments: Value) -> Value:
    return Emitter(arguments[0].builder).call(name, result, *arguments)


def call_address(address: Value, result: Type, *arguments: Value | Pointer) -> Value:
    """Call the C function that is at this address."""
    builder = address.builder
    raw = [argument.raw for argument in arguments]
    signature = ir.FunctionType(result, [each.type for each in raw])
    return Value(builder, builder.call(builder.inttoptr(address.raw, signature.as_pointer()), raw))


class Pointer:
    """An address in a C-ordered array.

    Loads and stores are checked against the array's ends only under NUMBA_BOUNDSCHECK=1.
    """

    def __init__(
        self,
        builder: Any,
        raw: Any,
        array_ends: tuple[Any, Any] | None,
        shape: Sequence[Value] = (),
    ) -> None:
        self.builder = builder
        self.raw = raw
        self.shape = shape
        self._array_ends = array_ends

    @classmethod
    def at(cls, address: Value) -> Pointer:
        """The int64 words from this address on. They are in no array, so no bound is checked."""
        return cls(address.builder, address.builder.inttoptr(address.raw, I64.as_pointer()), None)

    @classmethod
    def to_array(cls, address: Value, element: Type, shape: Sequence[Value]) -> Pointer:
        builder = address.builder
        data = builder.inttoptr(address.raw, element.as_pointer())
        end = builder.gep(data, [functools.reduce(operator.mul, shape).raw])
        return cls(builder, data, (data, end), shape)

    @property
    def address(self) -> Value:
        return Value(self.builder, self.builder.ptrtoint(self.raw, I64))

    @property
    def element(self) -> Type:
        return self.raw.type.pointee

    @property
    def itemsize(self) -> int:
        return _width(self.element) // 8

    def _at(self, raw: Any, shape: Sequence[Value] = ()) -> Pointer:
        return Pointer(self.builder, raw, self._array_ends, shape)

    def __add__(self, offset: Value | int) -> Pointer:
        step = offset.raw if isinstance(offset, Value) else I64(offset)
        return self._at(self.builder.gep(self.raw, [step]))

    def row(self, index: Value | int) -> Pointer:
        """What `array[index]` is in NumPy."""
        row_size = functools.reduce(operator.mul, self.shape[1:])
        return self._at((self + row_size * index).raw, self.shape[1:])

    def reshaped(self, *shape: Value | int) -> Pointer:
        sizes = [
            size if isinstance(size, Value) else Value(self.builder, I64(size)) for size in shape
        ]
        return self._at(self.raw, sizes)

    def view(self, element: Type) -> Pointer:
        return self._at(self.builder.bitcast(self.raw, element.as_pointer()))

    def _address(self, offset: Value | int, kind: Type) -> Any:
        address = (self + offset).view(kind).raw
        if compat.CHECKS_BOUNDS and self._array_ends:
            n_bytes = getattr(kind, "count", 1) * _width(getattr(kind, "element", kind)) // 8
            return faults.emit_bounds_check(self.builder, address, n_bytes, self._array_ends)
        return address

    def load(self, offset: Value | int = 0, lanes: int = 1) -> Value:
        address = self._address(offset, _vector(self.element, lanes))
        return Value(self.builder, self.builder.load(address, align=1))

    def store(self, offset: Value | int, value: Value) -> None:
        self.builder.store(value.raw, self._address(offset, value.raw.type), align=1)

    def atomically(self, operation: str, offset: Value, value: Value) -> Value:
        """Apply LLVM's "add" or "xchg" to a cell that threads share, and give its old value."""
        address = self._address(offset, self.element)
        old = self.builder.atomic_rmw(operation, address, value.raw, "monotonic")
        return Value(self.builder, old)

    def prefetch(self) -> None:
        arguments = (self.view(I8).raw, I32(0), I32(3), I32(1))
        call("llvm.prefetch.p0", ir.VoidType(), *(Value(self.builder, a) for a in arguments))


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = compat.stack_slot(self._builder, initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self._slot)


class Emitter:
    """Constants and run-time control flow."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self._loop_ends: list[Any] = []

    def constant(self, number: float, element: Type = I64, lanes: int = 1) -> Value:
        return Value(self.builder, element(number)).splat(lanes)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes))))

    def call(self, name: str, result: Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic, or a C function."""
        signature = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        function = compat.declare_function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, [each.raw for each in arguments]))

    def instruction(self, name: str, *arguments: Value) -> None:
        """`call`, for a function that returns nothing."""
        self.call(name, ir.VoidType(), *arguments)

    def stack_words(self, count: int) -> Pointer:
        """Room for so many int64, until the function returns."""
        words = compat.stack_slot(self.builder, I64, count)
        return Pointer.at(Value(self.builder, self.builder.ptrtoint(words, I64)))

    @contextmanager
    def when(self, condition: Value, *, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.raw, likely):
            yield

    def cases(
        self, selector: Value, choices: Iterable[Choice], *, ignore_others: bool = False
    ) -> Iterator[Choice]:
        """Emit the body once for each choice, and run the copy that `selector` names.

        Any other selector makes the kernel fail, unless `ignore_others` is set.
        """
        end = other = self.builder.append_basic_block()
        if not ignore_others:
            other = self.builder.append_basic_block()
            with self.builder.goto_block(other):
                faults.emit_report(self.builder)
                self.builder.branch(end)
        switch = self.builder.switch(selector.raw, other)
        for choice in choices:
            block = self.builder.append_basic_block()
            switch.add_case(selector.raw.type(int(choice)), block)
            self.builder.position_at_end(block)
            yield choice
            self.builder.branch(end)
        self.builder.position_at_end(end)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Like `while`. The loop is not unrolled: callers unroll what they need."""
        head, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        self._loop_ends.append(end)
        yield
        self._loop_ends.pop()
        self.builder.branch(head).set_metadata("llvm.loop", self._keep_loop_as_written())
        self.builder.position_at_end(end)

    def leave_loop(self) -> None:
        """Like `break`. It must be the last thing in a `when`."""
        self.builder.branch(self._loop_ends[-1])

    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Like `range`."""
        index = Variable(self.constant(0) + start)
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value = index.value + step

    def _keep_loop_as_written(self) -> Any:
        module = self.builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.disable_nonforced")])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, hint)  # LLVM knows a loop's node by its reference to itself.
        return loop

    def spans(self, count: Value, widths: Sequence[int]) -> Iterator[tuple[Value, int]]:
        """Loop over range(count) in vectors, as (start, lanes), using the widest that still fits.

        `widths` are descending powers of two.
        """
        start = self.constant(0)
        for lanes in widths:
            stop = count & -lanes
            for index in self.loop(start, stop, lanes):
                yield index, lanes
            start = stop

    def pair(self, first: Value, second: Value) -> Any:
        """Two values of one type, to be returned as a tuple."""
        return SimpleNamespace(raw=compat.make_array(self.builder, [first.raw, second.raw]))

    def return_early(self, result: Value) -> None:
        self.builder.ret(result.raw)


def c_function(symbol: str, n_arguments: int, result: Type = None) -> tuple[Emitter, list[Value]]:
    """Start a new module with a C function that takes int64s, and by default returns nothing."""
    signature = ir.FunctionType(result or ir.VoidType(), [I64] * n_arguments)
    function = ir.Function(ir.Module(), signature, symbol)
    builder = ir.IRBuilder(function.append_basic_block())
    return Emitter(builder), [Value(builder, argument) for argument in function.args]


def _wrap(lowering: compat.Lowering, builder: Any, kind: Any, raw: Any) -> Any:
    if isinstance(kind, types.Array):
        if kind.layout != "C":
            raise TypeError(f"emitted code takes C-ordered arrays, not {kind}")
        data, extents = lowering.data_and_shape(builder, kind, raw)
        end = builder.gep(data, [functools.reduce(builder.mul, extents)])
        return Pointer(builder, data, (data, end), [Value(builder, size) for size in extents])
    if isinstance(kind, compat.RecordType):
        fields = zip(kind, compat.unpack_tuple(builder, raw), strict=True)
        return kind.instance_class(*(_wrap(lowering, builder, *field) for field in fields))
    return Value(builder, raw)


def emitted(result: Any = types.void, *, inline: bool = True) -> Callable[[Any], Any]:
    """Make `emit(emitter, *arguments)` callable from compiled code, without the emitter.

    Arrays arrive as `Pointer`, numbers as `Value`, and records with their fields wrapped in the
    same way. `inline=False` gives the code a register allocation of its own.
    """

    def decorate(emit: Callable[..., Value | None]) -> Any:
        def define(lowering: compat.Lowering, module: Any, kinds: Any) -> Any:
            returned = ir.VoidType() if result == types.void else lowering.llvm_type(result)
            function_type = ir.FunctionType(returned, lowering.parameter_types(kinds))
            function = ir.Function(module, function_type, module.get_unique_name(emit.__name__))
            function.linkage = "internal"
            function.attributes.add("alwaysinline" if inline else "noinline")
            builder = ir.IRBuilder(function.append_basic_block())
            given = zip(kinds, lowering.from_parameters(builder, kinds, function.args), strict=True)
            value = emit(Emitter(builder), *(_wrap(lowering, builder, *each) for each in given))
            builder.ret_void() if value is None else builder.ret(value.raw)
            return function

        def lower(context: Any, caller: Any, signature: Any, arguments: Any) -> Any:
            lowering = compat.Lowering(context)
            kinds = tuple(signature.args[0])
            values = compat.unpack_tuple(caller, arguments[0])
            function = define(lowering, caller.module, kinds)
            outcome = caller.call(function, lowering.to_parameters(caller, kinds, values))
            return lowering.nothing() if result == types.void else outcome

        def typer(typing_context: Any, *kinds: Any) -> Any:
            return result(compat.star_arguments(kinds)), lower

        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return decorate
