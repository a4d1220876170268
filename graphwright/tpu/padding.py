"""Pads the replicas' inputs to one shape, as a TPU compiles for only one."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from graphwright.ir import Value, dtypes
from graphwright.rewrite import Builder, edits
from graphwright.support.errors import InputError
from graphwright.tpu import options
from graphwright.tpu.computation import Computation
from graphwright.tpu.options import Dims, PaddingSpec

MaximumShapes = Mapping[str, Any] | Sequence[Any] | None
_LEAST = 2
"""XLA takes an axis of size 1 for static."""
_ON_EACH_HOST: dict[str, Any] = {"_post_device_rewrite": True}
"""Has TensorFlow move a node to the host of the replica that reads it."""


def arguments(
    c: Computation, feeds: Sequence[Sequence[Value]], shapes: MaximumShapes, spec: PaddingSpec
) -> list[Value]:
    """Pass each input's values into the cluster, padded if it has a maximum shape."""
    maxima = _maxima(c, shapes)
    if spec is not PaddingSpec.AUTO and not maxima:
        warnings.warn("padding_spec does nothing without maximum_shapes", stacklevel=3)
    context, inside, is_dynamic = c.editor.context, [], False
    for value, each in zip(c.inputs, feeds, strict=True):
        name, sizes = value.node.name, dict[int, list[Value]]()
        if value in maxima:
            b = c.editor.builder(name)
            each, sizes = _padded(b, each, c.editor.declared_dims(value), maxima[value], spec)
        inside.append(c.cluster.input(tuple(each)))
        is_dynamic |= bool(sizes)
        b, (entry,) = c.editor.builder(f"{c.cluster.name}/{name}"), inside[-1].node.inputs
        for axis, size in sizes.items() if c.xla_options.enable_xla_dynamic_padder else ():
            (real_size,) = c.cluster.input(tuple(size)).node.inputs
            entry = b.XlaSetDynamicDimensionSize(entry, b.indices(axis), real_size)
        context.graph.set_inputs(inside[-1].node, [entry])
        c.enclosed += b.created
    for value in inside if is_dynamic else ():  # TensorFlow removes the identities so marked.
        edits.set_attrs(context, value.node, _tpu_input_identity=None)
    return inside


def _maxima(c: Computation, given: MaximumShapes) -> dict[Value, Dims | None]:
    """Read shapes that go by the inputs' names, or by their order. None is an input left alone."""
    if isinstance(given, Mapping):
        shapes = {c.editor.value(name, "pad"): shape for name, shape in given.items()}
    elif given is None or isinstance(given, list | tuple):
        shapes = dict(
            zip(c.inputs, c.per_input(given or None, None, "maximum_shapes"), strict=True)
        )
    else:
        raise options.wrong_kind("maximum_shapes", "a list or a dict of shapes", given)
    for value in shapes.keys() - c.inputs:
        raise InputError(f"cannot pad {value.node.name!r}: it is not among the inputs")
    return {value: options.dims(shape) for value, shape in shapes.items() if shape is not None}


def _padded(
    b: Builder, each: Sequence[Value], dims: Dims | None, maximum: Dims | None, spec: PaddingSpec
) -> tuple[Sequence[Value], dict[int, list[Value]]]:
    """Pad one input of all replicas. Also return the real sizes on each axis that varies."""
    if (ranked := maximum if dims is None else dims) is None:
        raise InputError(f"cannot pad {b.root.name!r}: give a maximum shape of known rank")
    dims, maximum = ((None,) * len(ranked) if x is None else x for x in (dims, maximum))
    pairs = list(zip(dims, maximum, strict=False))
    if len(dims) != len(maximum) or any(own and most and own > most for own, most in pairs):
        raise InputError(f"{b.root.name!r} of shape {list(dims)} does not fit in {list(maximum)}")
    if None not in dims:
        return each, {}
    shapes, zero = [b.Shape(x, **_ON_EACH_HOST) for x in each], b.indices(0)
    largest = b.Max(b.Pack(shapes), zero)
    if spec is PaddingSpec.POWER_OF_TWO:
        largest = _next_power_of_two(b, largest)
    is_open = b.const([pair == (None, None) for pair in pairs], dtypes.BOOL)
    stated = b.indices([max(most or 0, _LEAST) if own is None else own for own, most in pairs])
    target = b.SelectV2(is_open, b.Maximum(largest, b.indices(_LEAST)), stated)
    paddings = (b.Pack([b.ZerosLike(shape), b.Sub(target, shape)], axis=1) for shape in shapes)
    varying = [axis for axis, size in enumerate(dims) if size is None]
    sizes = {i: [b.GatherV2(shape, b.indices(i), zero) for shape in shapes] for i in varying}
    return [b.Pad(x, by, **_ON_EACH_HOST) for x, by in zip(each, paddings, strict=True)], sizes


def _next_power_of_two(b: Builder, sizes: Value) -> Value:
    natural = b.Log(b.Cast(b.Maximum(sizes, b.indices(1)), DstT=dtypes.FLOAT64))
    logarithm = b.RealDiv(natural, b.const(math.log(2), dtypes.FLOAT64))
    exponent = b.Ceil(b.Sub(logarithm, b.const(1e-12, dtypes.FLOAT64)))
    return b.Pow(b.indices(2), b.Cast(exponent, DstT=dtypes.INT32))
