"""Replaces nodes by their values, without letting the constants grow."""

from __future__ import annotations

from collections.abc import Hashable
from typing import cast

import numpy as np

from graphwright.ir import Array, Op, Tensor, Unsupported, Value, dtypes, shapes
from graphwright.ir.shapes import ITEM_KINDS
from graphwright.ops.families import Contraction
from graphwright.ops.generators import Splat
from graphwright.ops.quantization import QuantizationEmulation
from graphwright.ops.sources import StopGradient
from graphwright.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Feature,
    Replacement,
    constant,
    edits,
    rule,
)

_MAX_UNIFORM_BYTES = 2**24
"""A uniform constant is a few bytes in the file, but TensorFlow allocates all of it at load."""
_NEGLIGIBLE_BYTES = 256
_GROWTH_IN_LIMITS = 5
"""All folding together may add this many times the fold limit."""
_MAX_CONTRACTION_ELEMENTS = 2**22

_TOO_LARGE = "its result would make the file grow by more than the fold limit allows"
_FILLABLE = (dtypes.BOOL, dtypes.INT32, dtypes.INT64, dtypes.FLOAT32, dtypes.FLOAT64)


def _may_compress(b: Builder) -> bool:
    config = b.context.workspace.options.config
    return not config.experimental_disable_compressed_tensor_optimization


def _is_wanted_as_it_is(b: Builder) -> bool:
    workspace, op, name = b.context.workspace, b.root.op, b.root.op.name
    if isinstance(op, Splat):
        return not _may_compress(b)
    if isinstance(op, QuantizationEmulation):
        is_asked = workspace.options.config.experimental_disable_folding_quantization_emulation
        stores_levels = workspace.target.has(Feature.ONNX) and not workspace.awaits_quantization
        return is_asked or stores_levels
    if name == "Identity":  # Control edges that pick a branch have to come from it.
        return edits.needs_anchor(b.root.inputs[0].node)
    if name == "IdentityN":  # It is what a folded node leaves behind if its name must stay.
        return all(map(constant, b.root.inputs))
    return isinstance(op, StopGradient) and workspace.keep_gradients


@rule("_(*_)", EXACT, where=lambda op: all(x.kind in ITEM_KINDS for x in op.output_dtypes))
def use_inferred_values(b: Builder) -> Replacement:
    """Shapes, sizes and other integers that inference knows become constants."""
    tensors = []
    for value in b.root.outputs:
        known = value.type
        if known.items is None or (items := known.ints) is None:
            return None
        array = np.array(items, known.dtype.numpy).reshape(cast("tuple[int, ...]", known.shape))
        tensors.append(Tensor.of(array, known.dtype))
    return None if _is_wanted_as_it_is(b) else _one_or_all(tensors)


@rule("ShapeN(*operands)", EXACT)
def split_partly_known_shapes(b: Builder, operands: list[Value]) -> Replacement:
    """A ShapeN with some known results becomes single Shapes."""
    if all(value.type.ints is None for value in b.root.outputs):
        return None
    return [b.Shape(x, out_type=b.attr("out_type")) for x in operands]


@rule("(ZerosLike | OnesLike)(x)", EXACT)
def fill_known_shape(b: Builder, x: Value) -> Replacement:
    """ZerosLike or OnesLike of a known shape becomes a constant."""
    shape, dtype = shapes.all_ints(x.type.shape), b.type.dtype
    if shape is None or dtype.numpy is None or dtype is dtypes.STRING or _is_wanted_as_it_is(b):
        return None
    tensor = Tensor.full(shape, int(b.root.op.name == "OnesLike"), dtype)
    return tensor if tensor.size * dtype.numpy.itemsize <= _MAX_UNIFORM_BYTES else None


_OF_CONSTANTS = "_(const(_)) | _(const(_), const(_), *_)"


@rule(_OF_CONSTANTS, EXACT, where=lambda op: op.exact and op.has_kernel)
def evaluate(b: Builder) -> Replacement:
    """An op on constants becomes its result."""
    return _evaluate(b)


@rule(_OF_CONSTANTS, ROUNDING, where=lambda op: not op.exact and op.has_kernel)
def evaluate_with_rounding(b: Builder) -> Replacement:
    """The same where NumPy's last bit may differ from TensorFlow's, as for Tanh and sums."""
    return _evaluate(b)


@rule("Tile(const(tile), _)", EXACT)
def tile_of_one_value(b: Builder, tile: Tensor) -> Replacement:
    """A Tile of one repeated element that is too large to fold becomes a Fill."""
    shape = shapes.all_ints(b.type.shape)
    if shape is None or not tile.is_compact or tile.dtype not in _FILLABLE:
        return None
    element = Tensor(tile.dtype, (), tile.stored)
    return b.Fill(b.indices(shape), b.const(element)) if max(shape, default=0) < 2**31 else None


def _one_or_all(tensors: list[Tensor]) -> Replacement:
    return tensors[0] if len(tensors) == 1 else tensors or None


def _evaluate(b: Builder) -> Replacement:
    node, operands = b.root, []
    for value in node.inputs:
        if (tensor := constant(value)) is None or tensor.dtype is dtypes.STRING:
            return None
        operands.append(tensor)
    if _is_wanted_as_it_is(b):
        return b.decline("a gradient, a branch, a quantizer or the config needs it as it is")
    workspace = b.context.workspace
    limit = workspace.options.fold_limit
    freed = sum(
        tensor.stored_bytes
        for value, tensor in dict(zip(node.inputs, operands, strict=True)).items()
        if len(value.users) == 1 and not value.node.role
    )
    results = _compute_within(b, operands, max(limit - 1, freed))
    if results is None:
        return None
    size = sum(tensor.stored_bytes for tensor in results)
    is_new = size - freed > _NEGLIGIBLE_BYTES and not all(map(workspace.ops.has_constant, results))
    fits = reserve(b, _evaluate, size, freed) if is_new else size <= freed or size < limit
    return _one_or_all(results) if fits else b.decline(_TOO_LARGE)


def reserve(b: Builder, account: Hashable, size: int, freed: int) -> bool:
    """Whether a result of this size may be stored. If so, its growth is charged to the account."""
    workspace = b.context.workspace
    limit, growth = workspace.options.fold_limit, workspace.cache.get(account, 0) + size - freed
    if size >= limit or growth > _GROWTH_IN_LIMITS * limit:
        return False
    b.check_rounding()  # A fold that is declined must not use up the budget.
    workspace.cache[account] = growth
    return True


def _compute_within(b: Builder, operands: list[Tensor], room: int) -> list[Tensor] | None:
    """The root's results, unless computing them would take much more memory than `room`."""
    node, op, needed = b.root, b.root.op, 0
    for value in node.outputs:
        size, dtype = value.type.size, value.dtype.numpy
        if dtype is None or not (isinstance(size, int) or op.bounded):
            return None
        needed += dtype.itemsize * (size if isinstance(size, int) else 0)

    shape = shapes.all_ints(node.outputs[0].type.shape)
    if needed <= _MAX_UNIFORM_BYTES and shape and all(shape) and _may_compress(b):
        if op.elementwise and all(t.is_compact for t in operands):
            element = _compute(op, [cast("Array", tensor.stored) for tensor in operands])
            return element and [Tensor.full(shape, element[0].array, element[0].dtype)]
        if op.name == "Fill" or (op.keeps_splats and operands[0].is_compact):
            room = _MAX_UNIFORM_BYTES
    if needed > room:
        return b.decline(_TOO_LARGE)
    for tensor in operands:
        expanded = tensor.size - len(cast("Array", tensor.stored))
        too_slow = tensor.size > _MAX_CONTRACTION_ELEMENTS and isinstance(op, Contraction)
        if too_slow or expanded > max(room, 2**16):
            return b.decline("its operands are too large to compute with")
    results = _compute(op, [tensor.array for tensor in operands])
    return results or b.decline("its result depends on the platform, or TensorFlow would fail")


def _compute(op: Op, arrays: list[Array]) -> list[Tensor] | None:
    try:
        with np.errstate(all="ignore"):
            results = op.outputs_for(*arrays)
            # TensorFlow's arithmetic flushes denormals to zero, and NumPy's does not.
            if not op.moves_data and any(map(has_denormals, (*arrays, *results))):
                return None
    except (Unsupported, ValueError, IndexError, TypeError, ArithmeticError):
        return None  # If TensorFlow fails here too, it still will.
    if [array.dtype for array in results] != [dtype.numpy for dtype in op.output_dtypes]:
        return None
    return list(map(Tensor.of, results, op.output_dtypes))


def has_denormals(array: Array) -> bool:
    """Whether TensorFlow's arithmetic would take some element for zero."""
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.is_complex:
        return has_denormals(array.real) or has_denormals(array.imag)
    if not dtype.is_float or dtype is dtypes.FLOAT16:
        return False
    smallest = 2.0**-1022 if dtype is dtypes.FLOAT64 else 2.0**-126
    if array.size == 1:
        return 0 < abs(float(array.item())) < smallest
    magnitude = np.abs(array)
    if not array.size or np.minimum.reduce(magnitude, None) >= smallest:
        return False
    return bool(magnitude[magnitude < smallest].any())
