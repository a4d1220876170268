"""Puts a computation into a TPU cluster: as it is, on inputs of each replica's own, or sharded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphwright.ir import Effect, Node, ShapeAttr, Value, dtypes
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.rewrite import Builder
from graphwright.support.errors import InputError, check_choice
from graphwright.tpu.computation import Computation, XlaOptions

_LEAST = 2
"""XLA takes an axis of size 1 for static."""


class Replicated(NamedTuple):
    """A replicated graph, with the names by which it is run."""

    graph: GraphDef
    feeds: list[list[str]]
    fetches: list[list[str]]
    """Both have a list for each replica, in the order of `inputs` and `outputs`."""


def replicate(
    graph: Any,
    outputs: Iterable[str],
    num_replicas: int,
    *,
    inputs: Iterable[str] | None = None,
    maximum_shapes: Mapping[str, Sequence[int | None]] | None = None,
    padding_spec: str = "auto",
    device_assignment: Any = None,
    xla_options: XlaOptions | None = None,
) -> Replicated:
    """Run a computation on each replica, with inputs and outputs of its own.

    `inputs` are by default all the placeholders that the outputs need; any other is shared.
    """
    check_choice("padding spec", padding_spec, ("auto", "power_of_two"))
    c = Computation(graph, outputs, inputs, num_replicas, device_assignment, xla_options)
    editor, replicas = c.editor, range(num_replicas)
    maxima = {editor.value(name, "pad"): dims for name, dims in (maximum_shapes or {}).items()}
    for value in maxima.keys() - c.inputs:
        raise InputError(f"cannot pad {value.node.name!r}: it is not among the inputs")
    feeds, arguments = [], []
    for value in c.inputs:
        name, b = value.node.name, editor.builder(value.node.name)
        op = editor.ops.get("Placeholder", {k: value.node.op.attr(k) for k in ("dtype", "shape")})
        each = [editor.graph.add(f"replica_{i}/{name}", op).outputs[0] for i in replicas]
        feeds.append(each)
        sizes: dict[int, list[Value]] = {}
        if value in maxima:
            each, sizes = _padded(b, each, maxima[value], padding_spec == "power_of_two")
        inside, b = c.cluster.input(tuple(each)), editor.builder(f"{c.cluster.name}/{name}")
        for axis, size in sizes.items() if c.xla_options.enable_xla_dynamic_padder else ():
            number, real_size = b.indices(axis), c.cluster.input(tuple(size))
            inside = b.XlaSetDynamicDimensionSize(inside, number, real_size)
        c.enclosed += b.created
        arguments.append(inside)
    results, effects = c.run(arguments)
    fetches: list[list[Node]] = [[] for _ in replicas]
    for node, each_result in zip(c.output_nodes, results, strict=True):
        for i in replicas:
            own = each_result[i : i + 1] if each_result else []
            op = editor.ops.identity(tuple(value.dtype for value in own))
            fetches[i].append(editor.graph.add(f"replica_{i}/{node.name}", op, own, effects))
    kept = [*(n for each in fetches for n in each), *(x.node for each in feeds for x in each)]
    return Replicated(
        c.finished(kept, keeps_inputs=False),
        [[repr(each[i]) for each in feeds] for i in replicas],
        [[node.name + ":0" * len(node.outputs) for node in each] for each in fetches],
    )


def shard(
    graph: Any,
    outputs: Iterable[str],
    num_shards: int,
    *,
    inputs: Iterable[str] | None = None,
    input_shard_axes: Sequence[int] | None = None,
    outputs_from_all_shards: bool | Sequence[bool] = True,
    output_shard_axes: Sequence[int] | None = None,
    device_assignment: Any = None,
    xla_options: XlaOptions | None = None,
) -> GraphDef:
    """Split the inputs among the replicas and concatenate the outputs, under the same names.

    The axes are 0 by default. An output that is not from all shards is the first shard's.
    """
    c = Computation(graph, outputs, inputs, num_shards, device_assignment, xla_options)
    editor, arguments = c.editor, []
    input_axes = _each(input_shard_axes, 0, c.inputs, "input_shard_axes")
    for value, axis in zip(c.inputs, input_axes, strict=True):
        b, blocks = editor.builder(value.node.name), [value]
        if num_shards > 1:
            blocks = b.Split(b.indices(axis), value, num_split=num_shards).node.outputs
        arguments.append(c.cluster.input(tuple(blocks)))
    results, effects = c.run(arguments)
    axes = _each(output_shard_axes, 0, c.outputs, "output_shard_axes")
    flags = outputs_from_all_shards
    listed = None if isinstance(flags, bool) else flags
    flags = _each(listed, flags, c.outputs, "outputs_from_all_shards")
    wholes: dict[Node, dict[int, Value]] = {}
    for item, each, axis, is_from_all in zip(c.outputs, results, axes, flags, strict=True):
        ports = wholes.setdefault(item if isinstance(item, Node) else item.node, {})
        if each and isinstance(item, Value):
            b, is_joined = editor.builder(item.node.name), is_from_all and num_shards > 1
            ports[item.index] = b.ConcatV2(each, b.indices(axis)) if is_joined else each[0]
    for node, ports in wholes.items():
        if sorted(ports) != list(range(len(ports))) or node.op.effect is Effect.SOURCE:
            raise InputError(f"cannot keep the name {node.name!r}: fetch an Identity of it instead")
        for reader in (x for value in node.outputs[len(ports) :] for x in list(value.users)):
            editor.graph.set_inputs(reader, ())
        editor.forward(node, [ports[i] for i in range(len(ports))], effects)
    return c.finished(wholes, keeps_inputs=True)


def _each(given: Any, default: Any, items: Sequence[Any], name: str) -> Sequence[Any]:
    if given is not None and len(given) != len(items):
        raise InputError(f"{name} must have {len(items)} entries, not {len(given)}")
    return [default] * len(items) if given is None else given


def batch_parallel(
    graph: Any,
    outputs: Iterable[str],
    num_shards: int,
    *,
    inputs: Iterable[str] | None = None,
    device_assignment: Any = None,
    xla_options: XlaOptions | None = None,
) -> GraphDef:
    """Call `shard` with axis 0 for all inputs and outputs."""
    options = {"device_assignment": device_assignment, "xla_options": xla_options}
    return shard(graph, outputs, num_shards, inputs=inputs, **options)


def rewrite(
    graph: Any,
    outputs: Iterable[str],
    *,
    inputs: Iterable[str] | None = None,
    device_assignment: Any = None,
    xla_options: XlaOptions | None = None,
) -> GraphDef:
    """Compute the same feeds and fetches on one core."""
    options = {"device_assignment": device_assignment, "xla_options": xla_options}
    return shard(graph, outputs, 1, inputs=inputs, **options)


def _padded(
    b: Builder, each: Sequence[Value], maximum: Sequence[int | None], to_power_of_two: bool
) -> tuple[list[Value], dict[int, list[Value]]]:
    """Pad the replicas' inputs to one shape, as a TPU compiles for only one.

    Also return their real sizes on each axis that varies.
    """
    declared: ShapeAttr = each[0].node.op.attr("shape")
    dims = declared.dims if declared.dims is not None else (None,) * len(maximum)
    pairs = list(zip(dims, maximum, strict=False))
    if len(dims) != len(maximum) or any(own and most and own > most for own, most in pairs):
        raise InputError(f"{b.root.name!r} of shape {list(dims)} does not fit in {list(maximum)}")
    shapes, zero = [b.Shape(x) for x in each], b.indices(0)
    largest = b.Maximum(b.Max(b.Pack(shapes), zero), b.indices(_LEAST))
    if to_power_of_two:
        natural = b.Log(b.Cast(largest, DstT=dtypes.FLOAT64))
        logarithm = b.RealDiv(natural, b.const(math.log(2), dtypes.FLOAT64))
        exponent = b.Ceil(b.Sub(logarithm, b.const(1e-12, dtypes.FLOAT64)))
        largest = b.Pow(b.indices(2), b.Cast(exponent, DstT=dtypes.INT32))
    stated = [own if own is not None else most or -1 for own, most in pairs]
    is_open = b.const([size < 0 for size in stated], dtypes.BOOL)
    target = b.SelectV2(is_open, largest, b.indices(stated))
    paddings = (b.Pack([b.ZerosLike(shape), b.Sub(target, shape)], axis=1) for shape in shapes)
    varying = [axis for axis, size in enumerate(dims) if size is None]
    sizes = {i: [b.GatherV2(shape, b.indices(i), zero) for shape in shapes] for i in varying}
    return [b.Pad(x, padding) for x, padding in zip(each, paddings, strict=True)], sizes
