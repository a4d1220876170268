"""Puts a computation into a TPU cluster: as it is, on inputs of each replica's own, or sharded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from graphwright.errors import InputError, check_choice
from graphwright.ir import Effect, Node, Value
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.tpu import padding
from graphwright.tpu.computation import Computation, XlaOptions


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
        feeds.append(
            each := [editor.graph.add(f"replica_{i}/{name}", op).outputs[0] for i in replicas]
        )
        sizes: dict[int, list[Value]] = {}
        if value in maxima:
            each, sizes = padding.padded(b, each, maxima[value], padding_spec == "power_of_two")
        inside, b = c.cluster.input(tuple(each)), editor.builder(f"{c.cluster.name}/{name}")
        for axis, size in sizes.items() if c.xla_options.enable_xla_dynamic_padder else ():
            inside = b.XlaSetDynamicDimensionSize(
                inside, b.indices(axis), c.cluster.input(tuple(size))
            )
        c.enclosed += b.created
        arguments.append(inside)
    results, effects = c.run(arguments)
    fetches: list[list[Node]] = [[] for _ in replicas]
    for item, each_result in zip(c.outputs, results, strict=True):
        name = item.name if isinstance(item, Node) else item.node.name
        for i in replicas:
            own = each_result[i : i + 1] if each_result else []
            op = editor.ops.identity(tuple(value.dtype for value in own))
            fetches[i].append(editor.graph.add(f"replica_{i}/{name}", op, own, effects))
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
    for value, axis in zip(
        c.inputs, _each(input_shard_axes, 0, c.inputs, "input_shard_axes"), strict=True
    ):
        b = editor.builder(value.node.name)
        blocks = (
            b.Split(b.indices(axis), value, num_split=num_shards).node.outputs
            if num_shards > 1
            else [value]
        )
        arguments.append(c.cluster.input(tuple(blocks)))
    results, effects = c.run(arguments)
    axes = _each(output_shard_axes, 0, c.outputs, "output_shard_axes")
    is_one_flag = isinstance(outputs_from_all_shards, bool)
    flags = _each(
        None if is_one_flag else outputs_from_all_shards,
        outputs_from_all_shards,
        c.outputs,
        "outputs_from_all_shards",
    )
    wholes: dict[Node, dict[int, Value]] = {}
    for item, each, axis, is_from_all in zip(c.outputs, results, axes, flags, strict=True):
        ports = wholes.setdefault(item if isinstance(item, Node) else item.node, {})
        if each and isinstance(item, Value):
            b = editor.builder(item.node.name)
            ports[item.index] = (
                b.ConcatV2(each, b.indices(axis)) if is_from_all and num_shards > 1 else each[0]
            )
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
    return shard(
        graph,
        outputs,
        num_shards,
        inputs=inputs,
        device_assignment=device_assignment,
        xla_options=xla_options,
    )


def rewrite(
    graph: Any,
    outputs: Iterable[str],
    *,
    inputs: Iterable[str] | None = None,
    device_assignment: Any = None,
    xla_options: XlaOptions | None = None,
) -> GraphDef:
    """Compute the same feeds and fetches on one core."""
    return shard(
        graph,
        outputs,
        1,
        inputs=inputs,
        device_assignment=device_assignment,
        xla_options=xla_options,
    )
