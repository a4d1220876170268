"""Puts a computation into a TPU cluster: as it is, on inputs of each replica's own, or sharded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from graphwright.config.option_forms import names
from graphwright.ir import Effect, Node, Value
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.support.errors import InputError
from graphwright.tpu import options, padding
from graphwright.tpu.computation import Computation, Names


class Replicated(NamedTuple):
    """A replicated graph, with the names by which it is run."""

    graph: GraphDef
    feeds: list[list[str]]
    fetches: list[list[str]]
    """Both have a list for each replica, in the order of `inputs` and `outputs`."""


def replicate(
    graph: Any,
    outputs: Iterable[str],
    num_replicas: int | None = None,
    *,
    inputs: Names | Sequence[Sequence[str]] = None,
    infeed_queue: Any = None,
    infeed_inputs: Names = None,
    device_assignment: Any = None,
    name: str | None = None,
    maximum_shapes: padding.MaximumShapes = None,
    padding_spec: int | str | None = None,
    xla_options: Any = None,
) -> Replicated:
    """Run a computation on each replica, with inputs and outputs of its own.

    `inputs` are by default all the placeholders that the outputs need; any other is shared.
    Or it has a list for each replica, of the tensors that stand for all those placeholders.
    """
    spec = options.padding_spec(padding_spec)
    if maximum_shapes and infeed_queue is not None:
        raise InputError("maximum_shapes cannot go with an infeed queue, whose shapes are static")
    placeholders, rows = _names_or_rows(inputs)
    if rows and num_replicas not in (None, len(rows)):
        raise InputError(f"the inputs are for {len(rows)} replicas, not {num_replicas}")
    c = Computation(
        graph,
        outputs,
        (len(rows) or 1) if num_replicas is None else num_replicas,
        inputs=placeholders,
        infeed_queue=infeed_queue,
        infeed_inputs=infeed_inputs,
        device_assignment=device_assignment,
        name=name,
        xla_options=xla_options,
    )
    editor, replicas = c.editor, range(c.count)
    feeds = _given_feeds(c, rows) if rows else [_new_feeds(c, value) for value in c.inputs]
    results, effects = c.run(padding.arguments(c, feeds, maximum_shapes, spec), are_whole=False)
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


def _names_or_rows(inputs: Any) -> tuple[Names, list[tuple[str, ...]]]:
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], list | tuple):
        return None, [names(row, "inputs") for row in inputs]
    return inputs, []


def _new_feeds(c: Computation, value: Value) -> list[Value]:
    node, graph = value.node, c.editor.graph
    op = c.editor.ops.get(node.op.name, {key: node.op.attr(key) for key in ("dtype", "shape")})
    return [
        graph.add(f"replica_{i}/{node.name}", op, node.inputs).outputs[0] for i in range(c.count)
    ]


def _given_feeds(c: Computation, rows: Sequence[Sequence[str]]) -> list[list[Value]]:
    argument = f"each replica's inputs, which stand for {c.inputs},"
    columns = zip(*(c.per_input(row, None, argument) for row in rows), strict=True)
    feeds = [[c.editor.value(name, "pass") for name in column] for column in columns]
    for value, each in zip(c.inputs, feeds, strict=True):
        for x in (x for x in each if x.dtype is not value.dtype):
            raise InputError(f"{x} is {x.dtype}, and cannot stand for {value}, of {value.dtype}")
    return feeds


def shard(
    graph: Any,
    outputs: Iterable[str],
    num_shards: int = 1,
    *,
    inputs: Names = None,
    input_shard_axes: Sequence[int] | None = None,
    outputs_from_all_shards: bool | Sequence[bool] = True,
    output_shard_axes: Sequence[int] | None = None,
    infeed_queue: Any = None,
    infeed_inputs: Names = None,
    device_assignment: Any = None,
    name: str | None = None,
    xla_options: Any = None,
) -> GraphDef:
    """Split the inputs among the replicas and concatenate the outputs, under the same names.

    The axes are 0 by default, and scalars are stacked. An output that is not from all shards is
    the first shard's.
    """
    c = Computation(
        graph,
        outputs,
        num_shards,
        inputs=inputs,
        infeed_queue=infeed_queue,
        infeed_inputs=infeed_inputs,
        device_assignment=device_assignment,
        name=name,
        xla_options=xla_options,
    )
    editor, ranks = c.editor, c.editor.ranks()
    input_axes = c.per_input(input_shard_axes, 0, "input_shard_axes")
    arguments = [_split(c, value, axis) for value, axis in zip(c.inputs, input_axes, strict=True)]
    results, effects = c.run(arguments, are_whole=True)
    axes, flags = c.per_output(output_shard_axes, 0, "output_shard_axes"), outputs_from_all_shards
    flags = c.per_output(
        None if isinstance(flags, bool) else flags, flags, "outputs_from_all_shards"
    )
    wholes: dict[Node, dict[int, Value]] = {}
    for item, each, axis, is_from_all in zip(c.outputs, results, axes, flags, strict=True):
        ports = wholes.setdefault(item if isinstance(item, Node) else item.node, {})
        if each and isinstance(item, Value):
            ports[item.index] = (
                _joined(c, item, each, axis, ranks[item]) if is_from_all else each[0]
            )
    for node, ports in wholes.items():
        if sorted(ports) != list(range(len(ports))) or node.op.effect is Effect.SOURCE:
            raise InputError(f"cannot keep the name {node.name!r}: fetch an Identity of it instead")
        for reader in (x for value in node.outputs[len(ports) :] for x in list(value.users)):
            editor.graph.set_inputs(reader, ())
        editor.forward(node, [ports[i] for i in range(len(ports))], effects)
        editor.graph.set_device(node, "")
    return c.finished(wholes, keeps_inputs=True)


def _split(c: Computation, value: Value, axis: int) -> Value:
    if c.count == 1:
        return c.cluster.input((value,))
    name, dims = value.node.name, c.editor.declared_dims(value)
    if dims is not None and (not -len(dims) <= axis < len(dims) or (dims[axis] or 0) % c.count):
        raise InputError(
            f"cannot split {name!r} of shape {list(dims)} {c.count} ways on axis {axis}"
        )
    b = c.editor.builder(name)
    return c.cluster.input(tuple(b.Split(b.indices(axis), value, num_split=c.count).node.outputs))


def _joined(c: Computation, value: Value, each: list[Value], axis: int, rank: int | None) -> Value:
    b = c.editor.builder(value.node.name)
    if rank == 0:
        return b.Pack(each)
    if rank is not None and not -rank <= axis < rank:
        raise InputError(f"cannot join {value.node.name!r} of rank {rank} on axis {axis}")
    return b.ConcatV2(each, b.indices(axis)) if c.count > 1 else each[0]


def batch_parallel(
    graph: Any,
    outputs: Iterable[str],
    num_shards: int = 1,
    *,
    inputs: Names = None,
    infeed_queue: Any = None,
    infeed_inputs: Names = None,
    device_assignment: Any = None,
    name: str | None = None,
    xla_options: Any = None,
) -> GraphDef:
    """Call `shard` with axis 0 for all inputs and outputs."""
    return shard(**locals())


def rewrite(
    graph: Any,
    outputs: Iterable[str],
    *,
    inputs: Names = None,
    infeed_queue: Any = None,
    infeed_inputs: Names = None,
    device_assignment: Any = None,
    name: str | None = None,
    xla_options: Any = None,
) -> GraphDef:
    """Compute the same feeds and fetches on one core."""
    return shard(**locals(), outputs_from_all_shards=False)
