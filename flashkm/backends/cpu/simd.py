"""Vectors of any length as a Numba type. LLVM maps them to the machine's registers.

Operators work lane by lane, and spread a scalar operand, converted to the lanes' type. Nothing is
reordered or fused unless asked (`fma`). Offsets count elements from the start of a C-contiguous
array of any shape, and are not checked. Lane counts must be compile-time constants.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_COMPARISONS = ("<", "<=", ">", "!=")  # each false for NaN


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"{dtype}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def instruction(define: Callable[..., Any]) -> Any:
    """An intrinsic from a function of the argument types that returns (result type, emitter).

    The emitter gets the lowering context, the IR builder and the arguments' values.
    """

    def typer(_: Any, *arguments: Any) -> Any:
        kinds = (
            arguments[0] if len(arguments) == 1 and isinstance(arguments[0], tuple) else arguments
        )
        result, emit = define(*kinds)

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            value = emit(context, builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result is types.void else value

        return result(types.StarArgTuple.from_types(kinds)), lower

    typer.__name__, typer.__doc__ = define.__name__, define.__doc__
    return intrinsic(prefer_literal=True)(typer)


def call(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [value.type for value in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments)


def shuffle(builder: Any, a: Any, b: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(list(picks)))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    data = context.make_helper(builder, kind, array).data
    return builder.gep(data, [builder.sext(offset, I64)])


def _suffix(vector: Vector) -> str:
    letter = "f" if isinstance(vector.dtype, types.Float) else "i"
    return f"v{vector.lanes}{letter}{vector.dtype.bitwidth}"


def _spread(context: Any, builder: Any, kinds: Any, values: Any, vector: Vector) -> list[Any]:
    return [
        value
        if isinstance(kind, Vector)
        else splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _common(*kinds: Any) -> Vector:
    (vector,) = {kind for kind in kinds if isinstance(kind, Vector)}
    return vector


def _binary(builder: Any, vector: Vector, on_floats: str, on_integers: str, a: Any, b: Any) -> Any:
    is_float = isinstance(vector.dtype, types.Float)
    if on_floats in _COMPARISONS:
        return (builder.fcmp_ordered if is_float else builder.icmp_signed)(on_floats, a, b)
    return getattr(builder, on_floats if is_float else on_integers)(a, b)


def _define_operator(functions: Sequence[Any], on_floats: str, on_integers: str = "") -> None:
    def typer(a: Any, b: Any) -> Vector | None:
        if not isinstance(a, Vector) and not isinstance(b, Vector):
            return None
        vector = _common(a, b)
        return Vector(types.boolean, vector.lanes) if on_floats in _COMPARISONS else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _common(*signature.args)
        operands = _spread(context, builder, signature.args, values, vector)
        return _binary(builder, vector, on_floats, on_integers, *operands)

    for function in functions:
        type_callable(function)(lambda _: typer)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *kinds)(lower)


_define_operator((operator.add, operator.iadd), "fadd", "add")
_define_operator((operator.sub, operator.isub), "fsub", "sub")
_define_operator((operator.mul,), "fmul", "mul")
_define_operator((operator.truediv,), "fdiv")
_define_operator((operator.and_,), "", "and_")
_define_operator((operator.or_,), "", "or_")
_define_operator((operator.xor,), "", "xor")
_define_operator((operator.lshift,), "", "shl")
_define_operator((operator.rshift,), "", "lshr")
_define_operator((operator.lt,), "<")
_define_operator((operator.le,), "<=")
_define_operator((operator.gt,), ">")
_define_operator((operator.ne,), "!=")


@instruction
def full(lanes: Any, value: Any) -> Any:
    vector = Vector(types.unliteral(value), lanes.literal_value)
    return vector, lambda context, builder, _, scalar: splat(builder, scalar, vector.lanes)


@instruction
def lane_numbers(lanes: Any) -> Any:
    count = lanes.literal_value
    return Vector(types.int64, count), lambda *_: ir.VectorType(I64, count)(list(range(count)))


@instruction
def load(array: Any, offset: Any, lanes: Any) -> Any:
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, values: Any, at: Any, _: Any) -> Any:
        pointer = address(context, builder, array, values, at)
        typed = builder.bitcast(pointer, context.get_value_type(vector).as_pointer())
        return builder.load(typed, align=1)

    return vector, emit


@instruction
def load_where(array: Any, offset: Any, mask: Any) -> Any:
    """Zero in the lanes outside the mask, whose memory is not touched."""
    vector = Vector(array.dtype, mask.lanes)

    def emit(context: Any, builder: Any, values: Any, at: Any, wanted: Any) -> Any:
        result = context.get_value_type(vector)
        pointer = address(context, builder, array, values, at)
        name = f"llvm.masked.load.{_suffix(vector)}.p0"
        return call(builder, name, result, [pointer, I32(1), wanted, result(None)])

    return vector, emit


@instruction
def gather(array: Any, indices: Any) -> Any:
    """`array[indices]`."""
    vector = Vector(array.dtype, indices.lanes)

    def emit(context: Any, builder: Any, values: Any, picks: Any) -> Any:
        result = context.get_value_type(vector)(None)
        for lane in map(I32, range(vector.lanes)):
            pointer = address(context, builder, array, values, builder.extract_element(picks, lane))
            result = builder.insert_element(result, builder.load(pointer), lane)
        return result

    return vector, emit


@instruction
def store(array: Any, offset: Any, vector: Any) -> Any:
    assert array.dtype == vector.dtype

    def emit(context: Any, builder: Any, values: Any, at: Any, value: Any) -> None:
        pointer = address(context, builder, array, values, at)
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)

    return types.void, emit


@instruction
def convert(vector: Any, dtype: Any) -> Any:
    """As `astype`, but not from floats to integers."""
    old, new = vector.dtype, dtype.instance_type
    result = Vector(new, vector.lanes)
    wider = new.bitwidth > old.bitwidth
    if isinstance(old, types.Float):
        name = "fpext" if wider else "fptrunc"
    elif isinstance(new, types.Float):
        name = "sitofp" if old.signed else "uitofp"
    else:
        name = ("sext" if old.signed else "zext") if wider else "trunc"
    return result, lambda context, builder, value, _: getattr(builder, name)(
        value, context.get_value_type(result)
    )


@instruction
def view(value: Any, dtype: Any) -> Any:
    """The bits of a vector, or of a scalar, as another type."""
    result = dtype.instance_type
    if isinstance(value, Vector):
        result = Vector(result, value.lanes * value.dtype.bitwidth // result.bitwidth)
    return result, lambda context, builder, bits, _: builder.bitcast(
        bits, context.get_value_type(result)
    )


@instruction
def where(mask: Any, yes: Any, no: Any) -> Any:
    vector = _common(yes, no)
    return vector, lambda context, builder, chosen, *values: builder.select(
        chosen, *_spread(context, builder, (yes, no), values, vector)
    )


def _pick(comparison: str) -> tuple[Any, Any]:
    """The lane-wise and the across-lanes form of a minimum or maximum."""

    def pick(builder: Any, vector: Vector, a: Any, b: Any) -> Any:
        return builder.select(_binary(builder, vector, comparison, "", a, b), a, b)

    def lanewise(a: Any, b: Any) -> Any:
        vector = _common(a, b)
        return vector, lambda context, builder, *values: pick(
            builder, vector, *_spread(context, builder, (a, b), values, vector)
        )

    def across(vector: Any) -> Any:
        def emit(_: Any, builder: Any, value: Any) -> Any:
            while half := value.type.count // 2:
                halves = (shuffle(builder, value, value, range(i, i + half)) for i in (0, half))
                value = pick(builder, vector, *halves)
            return builder.extract_element(value, I32(0))

        return vector.dtype, emit

    return instruction(lanewise), instruction(across)


minimum, least = _pick("<")  # minimum(a, b) is b where either is NaN
maximum, greatest = _pick(">")


@instruction
def total(vector: Any) -> Any:
    """The sum of float lanes, neighbours first: ((0 + 1) + (2 + 3)) + ..."""

    def emit(_: Any, builder: Any, value: Any) -> Any:
        while (lanes := value.type.count) > 1:
            even, odd = (shuffle(builder, value, value, range(i, lanes, 2)) for i in (0, 1))
            value = builder.fadd(even, odd)
        return builder.extract_element(value, I32(0))

    return vector.dtype, emit


@instruction
def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the machine can."""
    vector = _common(a, b, c)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        operands = _spread(context, builder, (a, b, c), values, vector)
        return call(builder, f"llvm.fmuladd.{_suffix(vector)}", operands[0].type, operands)

    return vector, emit


@instruction
def sqrt(vector: Any) -> Any:
    name = f"llvm.sqrt.{_suffix(vector)}"
    return vector, lambda _, builder, value: call(builder, name, value.type, [value])


@instruction
def bits(mask: Any) -> Any:
    """A mask of up to 64 lanes as an integer, lane 0 lowest."""
    return types.int64, lambda _, builder, value: builder.zext(
        builder.bitcast(value, ir.IntType(mask.lanes)), I64
    )


@instruction
def transposed(*rows: Any) -> Any:
    """The columns of eight vectors of eight lanes, by the interleaves that machines have."""
    stages = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    )
    result = types.UniTuple(rows[0], 8)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        v = list(values)
        for gap, *patterns in stages:
            for i in (i for i in range(8) if not i & gap):
                v[i], v[i + gap] = (shuffle(builder, v[i], v[i + gap], p) for p in patterns)
        return context.make_tuple(builder, result, [v[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)])

    return result, emit
