"""Single instructions that Numba does not expose, and those that differ between machines."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from flashkm.backends.cpu.simd import (
    I8,
    I16,
    I32,
    Vector,
    address,
    call,
    instruction,
    shuffle,
    splat,
)

# The forms of each instruction, best first: the feature, the 32-bit lanes, and LLVM's name.
_Form = tuple[str, int, str]
_MULTIPLY_PAIRS = (
    ("+avx512bw", 16, "llvm.x86.avx512.pmaddw.d.512"),
    ("+avx2", 8, "llvm.x86.avx2.pmadd.wd"),
    ("+sse2", 4, "llvm.x86.sse2.pmadd.wd"),
)
_ADD_QUADS = (
    ("+avx512vnni", 16, "llvm.x86.avx512.vpdpbusd.512"),
    ("+avxvnni", 8, "llvm.x86.avx512.vpdpbusd.256"),
    # LLVM does not detect this feature: it has to be named in NUMBA_CPU_FEATURES.
    ("+i8mm", 4, "llvm.aarch64.neon.usdot.v4i32.v16i8"),
)
_MULTIPLY_BYTES = (
    ("+avx512bw", 16, "llvm.x86.avx512.pmaddubs.w.512"),
    ("+avx2", 8, "llvm.x86.avx2.pmadd.ub.sw"),
)
_INVERSE_ROOT = (("+avx", 8, "llvm.x86.avx.rsqrt.ps.256"),)
ROOT_ERROR = 2.0**-11  # x86 promises 1.5 * 2**-12


def _features(context: Any) -> list[str]:
    return context.codegen().magic_tuple()[2].split(",")


def _form(context: Any, forms: Sequence[_Form], lanes: int = 16) -> _Form | None:
    return next((f for f in forms if f[0] in _features(context) and f[1] <= lanes), None)


def _as(builder: Any, value: Any, lane: Any) -> Any:
    count = value.type.count * value.type.element.width // lane.width
    return builder.bitcast(value, ir.VectorType(lane, count))


def _by_register(builder: Any, form: _Form, lanes: int, result: Any, operands: Any) -> Any:
    """Apply an instruction to operands of `lanes` 32-bit lanes, a register at a time."""
    registers, parts = lanes // form[1], []
    for i in range(registers):
        sizes = [v.type.count // registers for v in operands]
        cut = [
            shuffle(builder, v, v, range(i * size, (i + 1) * size))
            for v, size in zip(operands, sizes, strict=True)
        ]
        parts.append(call(builder, form[2], result, cut))
    while len(parts) > 1:
        parts = [*parts[2:], shuffle(builder, parts[0], parts[1], range(2 * parts[0].type.count))]
    return parts[0]


def _multiply_pairs(context: Any, builder: Any, left: Any, right: Any) -> Any:
    count = left.type.count
    halves = [_as(builder, v, I16) for v in (left, right)]
    if form := _form(context, _MULTIPLY_PAIRS, count):
        return _by_register(builder, form, count, ir.VectorType(I32, form[1]), halves)
    products = []
    for first in (0, 1):
        narrow = (shuffle(builder, v, v, range(first, 2 * count, 2)) for v in halves)
        products.append(builder.mul(*(builder.sext(v, left.type) for v in narrow)))
    return builder.add(*products)


def _add_pairs(context: Any, builder: Any, sums: Any, left: Any, right: Any) -> Any:
    return builder.add(sums, _multiply_pairs(context, builder, left, right))


def _halved(context: Any) -> _Form | None:
    """The form that adds up the products of bytes in two int16 a lane, if that is the best."""
    return None if _form(context, _ADD_QUADS) else _form(context, _MULTIPLY_BYTES)


def _add_quads(context: Any, builder: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    count, quads = sums.type.count, [_as(builder, v, I8) for v in (unsigned, signed)]
    if form := _halved(context):
        products = _by_register(builder, form, count, ir.VectorType(I16, 2 * form[1]), quads)
        return _as(builder, builder.add(_as(builder, sums, I16), products), I32)
    if form := _form(context, _ADD_QUADS):
        operands = [unsigned, signed] if "x86" in form[2] else quads
        return _by_register(builder, form, count, ir.VectorType(I32, form[1]), [sums, *operands])
    for first in range(4):
        a, b = (shuffle(builder, v, v, range(first, 4 * count, 4)) for v in quads)
        product = builder.mul(builder.zext(a, sums.type), builder.sext(b, sums.type))
        sums = builder.add(sums, product)
    return sums


def _for_each_row(add: Callable[..., Any]) -> Any:
    def add_each(sums: Any, column: Any, rows: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, *values: Any) -> Any:
            totals, vector, sources, index = values
            results = []
            for i in range(len(sums)):
                row = builder.extract_value(sources, i)
                word = builder.load(address(context, builder, rows.dtype, row, index))
                spread = splat(builder, word, column.lanes)
                total = builder.extract_value(totals, i)
                results.append(add(context, builder, total, vector, spread))
            return context.make_tuple(builder, sums, results)

        return sums, emit

    return instruction(add_each)


# (sums, column, rows, at): each of `sums`, plus the products of `column` and its row's word `at`.
add_pair_products = _for_each_row(_add_pairs)
add_quad_products = _for_each_row(_add_quads)
spread_words = _for_each_row(lambda *values: values[-1])  # only the words, in every lane


@instruction
def multiply_pairs(a: Any, b: Any) -> Any:
    """Each int32 lane holds two int16: the sum of the two products."""
    return a, _multiply_pairs


@instruction
def multiplies_bytes() -> Any:
    """Whether `add_quads` is an instruction or two on this machine."""
    forms = _ADD_QUADS + _MULTIPLY_BYTES
    return types.boolean, lambda context, _: context.get_constant(
        types.boolean, _form(context, forms) is not None
    )


@instruction
def add_quads(sums: Any, unsigned: Any, signed: Any) -> Any:
    """Each of sixteen int32 lanes holds four bytes: add their four products to `sums`.

    The sums are in a form that only `add_quad_totals` reads. In `signed`, the magnitudes of the
    two low bytes, and those of the two high bytes, must add up to 128 at most.
    """
    return sums, _add_quads


@instruction
def add_quad_totals(totals: Any, sums: Any) -> Any:
    """Each of a tuple of int32 vectors, plus what the matching result of `add_quads` stands for.
    The two low bytes' part of that must fit an int16, and so must the two high bytes'."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        results = []
        for total, part in zip(*(cgutils.unpack_tuple(builder, v) for v in values), strict=True):
            if _halved(context):
                part = _multiply_pairs(context, builder, part, part.type(0x10001))
            results.append(builder.add(total, part))
        return context.make_tuple(builder, totals, results)

    return totals, emit


@instruction
def multiply_high(a: Any, b: Any) -> Any:
    """The high halves of the products of int16 lanes."""

    def emit(_: Any, builder: Any, left: Any, right: Any) -> Any:
        wide = ir.VectorType(I32, a.lanes)
        product = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        return builder.trunc(builder.lshr(product, wide(16)), left.type)

    return a, emit


@instruction
def inverse_root(vector: Any) -> Any:
    """Of positive, normal float32, within ROOT_ERROR times itself."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        if form := _form(context, _INVERSE_ROOT, vector.lanes):
            result = ir.VectorType(ir.FloatType(), form[1])
            return _by_register(builder, form, vector.lanes, result, [value])
        root = call(builder, f"llvm.sqrt.v{vector.lanes}f32", value.type, [value])
        return builder.fdiv(value.type(1.0), root)

    return vector, emit


@instruction
def repeated(value: Any, like: Any) -> Any:
    """A tuple of `value`, as long as the tuple `like`."""
    result = types.UniTuple(value, len(like))
    return result, lambda context, builder, one, _: context.make_tuple(
        builder, result, [one] * len(like)
    )


@instruction
def from_float16(vector: Any) -> Any:
    """float32 from the bits of float16."""

    def emit(context: Any, builder: Any, value: Any) -> Any:
        floats, words = (ir.VectorType(lane, vector.lanes) for lane in (ir.FloatType(), I32))
        if "+f16c" in _features(context) or not context.codegen().magic_tuple()[0].startswith(
            "x86"
        ):
            halves = builder.bitcast(value, ir.VectorType(ir.HalfType(), vector.lanes))
            return builder.fpext(halves, floats)
        # Older x86 would need a library routine that the JIT does not have.
        wide = builder.zext(value, words)
        sign = builder.shl(builder.and_(wide, words(0x8000)), words(16))
        moved = builder.shl(builder.and_(wide, words(0x7FFF)), words(13))
        scaled = builder.bitcast(
            builder.fmul(builder.bitcast(moved, floats), floats(2.0**112)), words
        )
        finite = builder.icmp_unsigned("<", moved, words(0x7C00 << 13))
        magnitude = builder.select(finite, scaled, builder.or_(moved, words(0x7F800000)))
        return builder.bitcast(builder.or_(magnitude, sign), floats)

    return Vector(types.float32, vector.lanes), emit


@instruction
def prefetch(array: Any, offset: Any) -> Any:
    """Start bringing an element's cache line closer. Any offset is harmless."""

    def emit(context: Any, builder: Any, values: Any, at: Any) -> None:
        pointer = builder.bitcast(address(context, builder, array, values, at), I8.as_pointer())
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(2), I32(1)])

    return types.void, emit


@instruction
def own_frame() -> Any:
    """Keep the calling function apart from its callers, with a stack aligned to a cache line.

    Its loops then get the same registers whoever calls, and no vector that is put aside on the
    stack straddles two pages, which can double a loop's time.
    """

    def emit(_: Any, builder: Any) -> None:
        builder.function.attributes.add("noinline")
        builder.function.attributes.alignstack = 64

    return types.void, emit


@instruction
def fetch_add(counters: Any, index: Any, amount: Any) -> Any:
    """Add to an int64 that threads share, and return what it was."""

    def emit(context: Any, builder: Any, values: Any, at: Any, step: Any) -> Any:
        pointer = address(context, builder, counters, values, at)
        return builder.atomic_rmw("add", pointer, step, "monotonic")

    return types.int64, emit


@instruction
def lowest_bit(word: Any) -> Any:
    """The position of the lowest set bit of a non-zero integer."""
    return word, lambda _, builder, value: builder.cttz(value, ir.IntType(1)(1))


@instruction
def count_bits(word: Any) -> Any:
    return word, lambda _, builder, value: builder.ctpop(value)
