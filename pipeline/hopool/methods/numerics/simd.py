"""Explicit SIMD vectors as values inside Numba kernels.

Numba auto-vectorises only long loops well. The kernels in this package process rows of 8 to 64 values that must stay in
registers, so they use explicit vectors. These are LLVM's portable vector types: on a processor with narrower registers,
each operation compiles to several instructions. Arithmetic and comparisons are element-wise, and scalars broadcast.
Operations that NumPy also has (`full`, `arange`, `where`, `sqrt`, `maximum`, `minimum`) have NumPy's names.

Numba does not invalidate cached kernels when this file changes: delete the `__pycache__` directories after editing it.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = extending.intrinsic  # Its annotation requires the typing context, which callers omit.
LANES = 16
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `lanes` values of `dtype`."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _shuffle_lanes(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(order)), order))


def _broadcast_value(context: Any, builder: Any, value: Any, numba_type: Any, vector: Vector) -> Any:
    if isinstance(numba_type, Vector):
        return value
    undefined = ir.Constant(context.get_value_type(vector), ir.Undefined)
    first = builder.insert_element(undefined, context.cast(builder, value, numba_type, vector.dtype), _INT32(0))
    return _shuffle_lanes(builder, first, undefined, [0] * vector.lanes)


def _get_pointer(context: Any, builder: Any, numba_types: Any, values: Any, vector: Vector) -> Any:
    """Return a pointer to the vector that starts at `array[index]`, where `array, index = values[:2]`."""
    array = context.make_array(numba_types[0])(context, builder, values[0])
    is_tuple = isinstance(numba_types[1], types.BaseTuple)
    typed_indices = (
        zip(cgutils.unpack_tuple(builder, values[1]), numba_types[1], strict=True)
        if is_tuple
        else [(values[1], numba_types[1])]
    )
    index = [context.cast(builder, value, numba_type, types.intp) for value, numba_type in typed_indices]
    pointer = cgutils.get_item_pointer(context, builder, numba_types[0], array, index)
    return builder.bitcast(pointer, context.get_value_type(vector).as_pointer())


def _call_intrinsic(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call the LLVM intrinsic `name`, overloaded for the type of the first vector in `values`."""
    vector = next(value.type for value in values if isinstance(value.type, ir.VectorType))
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(result, [value.type for value in values]), full_name
    )
    return builder.call(function, values, fastmath=() if result == ir.VoidType() else ("reassoc", "nnan", "nsz"))


def _compare_lanes(builder: Any, symbol: str, left: Any, right: Any) -> Any:
    is_integer = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(symbol, left, right)


def _pack_mask(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Return the `lanes` consecutive values that start at `array[index]`. Bounds are not checked."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_get_pointer(context, builder, signature.args, values, vector), align=1)

    return vector(array, index, lanes), emit_code


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the consecutive values that start at `array[index]`. Bounds are not checked."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_pointer(context, builder, signature.args, values, vector), align=1)

    return (types.void(array, index, vector), emit_code) if vector.dtype == array.dtype else None


@intrinsic
def store_compressed(_: Any, array: Any, index: Any, vector: Any, mask: Any) -> Any:
    """Write `vector[mask]` contiguously, starting at `array[index]`. Bounds are not checked."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        start = _get_pointer(context, builder, signature.args, values, vector)
        start = builder.bitcast(start, values[2].type.element.as_pointer())
        _call_intrinsic(builder, "masked.compressstore", ir.VoidType(), values[2], start, values[3])

    return types.void(array, index, vector, mask), emit_code


@intrinsic(prefer_literal=True)
def full(_: Any, array: Any, value: Any, lanes: Any) -> Any:
    """Return `lanes` copies of `value`, with the dtype of `array`."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast_value(context, builder, values[1], value, vector)

    return vector(array, value, lanes), emit_code


@intrinsic(prefer_literal=True)
def arange(_: Any, lanes: Any) -> Any:
    """Return the int32 vector 0, 1, ..., lanes - 1."""
    vector = Vector(types.int32, lanes.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return ir.Constant(context.get_value_type(vector), list(range(vector.lanes)))

    return vector(lanes), emit_code


@intrinsic
def gather(_: Any, array: Any, index: Any, offsets: Any) -> Any:
    """Return the values at the element offsets `offsets` from `array[index]`. Bounds are not checked."""
    vector = Vector(array.dtype, offsets.lanes)

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.Constant(context.get_value_type(vector), ir.Undefined)
        start = _get_pointer(context, builder, signature.args, values, vector)
        start = builder.bitcast(start, result.type.element.as_pointer())
        for lane in map(_INT32, range(vector.lanes)):
            value = builder.load(builder.gep(start, [builder.extract_element(values[2], lane)]))
            result = builder.insert_element(result, value, lane)
        return result

    return vector(array, index, offsets), emit_code


@intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return `vector[index]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return vector.dtype(vector, index), emit_code


@intrinsic
def shift_lanes(_: Any, previous: Any, vector: Any) -> Any:
    """Return `[previous[-1], *vector[:-1]]`."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _shuffle_lanes(builder, values[0], values[1], list(range(vector.lanes - 1, 2 * vector.lanes - 1)))

    return vector(previous, vector), emit_code


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set and `if_false`, which may be a scalar, in the others."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(values[0], values[1], _broadcast_value(context, builder, values[2], if_false, if_true))

    return if_true(mask, if_true, if_false), emit_code


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call_intrinsic(builder, "sqrt", values[0].type, values[0])

    return vector(vector), emit_code


def _register_operator(name: Any, build_instruction: Any, returns_mask: bool = False) -> None:
    """Implement the binary function `name` element-wise, for a vector and either a vector or a scalar."""

    @type_callable(name)
    def make_typer(_: Any) -> Any:
        def infer_type(left: Any, right: Any) -> Any:
            if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
                return Vector(types.boolean, left.lanes) if returns_mask else left
            return None

        return infer_type

    @lower_builtin(name, Vector, types.Any)
    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, other = signature.args
        return build_instruction(builder, values[0], _broadcast_value(context, builder, values[1], other, vector))


def _make_arithmetic(float_opcode: str, integer_opcode: str) -> Any:
    def build_instruction(builder: Any, left: Any, right: Any) -> Any:
        if isinstance(left.type.element, ir.IntType):
            return getattr(builder, integer_opcode)(left, right)
        return getattr(builder, float_opcode)(left, right, flags=("contract", "nsz"))

    return build_instruction


def maximum(vector: Any, other: Any) -> Any:
    raise NotImplementedError("vector operations are available only inside compiled kernels")


def minimum(vector: Any, other: Any) -> Any:
    raise NotImplementedError("vector operations are available only inside compiled kernels")


for _names, _instruction in {
    (operator.add, operator.iadd): _make_arithmetic("fadd", "add"),
    (operator.sub, operator.isub): _make_arithmetic("fsub", "sub"),
    (operator.mul, operator.imul): _make_arithmetic("fmul", "mul"),
    (operator.truediv,): _make_arithmetic("fdiv", "sdiv"),
    (maximum,): lambda builder, a, b: builder.select(_compare_lanes(builder, ">", a, b), a, b),
    (minimum,): lambda builder, a, b: builder.select(_compare_lanes(builder, "<", a, b), a, b),
}.items():
    for _name in _names:
        _register_operator(_name, _instruction)
for _name, _symbol in {operator.gt: ">", operator.lt: "<", operator.ge: ">=", operator.eq: "=="}.items():
    _register_operator(
        _name, lambda builder, a, b, symbol=_symbol: _compare_lanes(builder, symbol, a, b), returns_mask=True
    )


def _make_reduction(build_instruction: Any, result: Any = None) -> Any:
    @intrinsic
    def reduce_vector(_: Any, vector: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build_instruction(builder, values[0])

        return (result or vector.dtype)(vector), emit_code

    return reduce_vector


reduce_sum = _make_reduction(
    lambda builder, v: _call_intrinsic(builder, "vector.reduce.fadd", v.type.element, v.type.element(0), v)
)
reduce_max = _make_reduction(lambda builder, v: _call_intrinsic(builder, "vector.reduce.fmax", v.type.element, v))
reduce_min = _make_reduction(lambda builder, v: _call_intrinsic(builder, "vector.reduce.fmin", v.type.element, v))
# Reductions of a mask. `find_first_true` returns 64 if no lane is set.
pack_bits = _make_reduction(_pack_mask, types.int64)
count_true = _make_reduction(lambda builder, mask: builder.ctpop(_pack_mask(builder, mask)), types.int64)
find_first_true = _make_reduction(
    lambda builder, mask: builder.cttz(_pack_mask(builder, mask), ir.IntType(1)(0)), types.int64
)
