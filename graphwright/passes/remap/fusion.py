"""Merges a layer with its bias and its activation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from graphwright.analysis.effects import reads_mutable
from graphwright.ir import Node, Op, Role, Value, dtypes, shapes
from graphwright.ops import signatures
from graphwright.ops.traits import releases
from graphwright.ops.traits.layouts import NORMS
from graphwright.passes import gelu
from graphwright.passes.arithmetic import activations, layers
from graphwright.passes.remap import kernels, placement
from graphwright.rewrite import (
    ROUNDING,
    Context,
    Rule,
    declare,
    edits,
    may_look_through,
)

FUSE_LAYER = declare("fuse_layer", ROUNDING, "x")
FUSE_BATCH_NORM = declare("fuse_batch_norm", ROUNDING, "x")
_GELU_NODES = 12


class _Tail(NamedTuple):
    """What follows the bias."""

    last: Node
    steps: tuple[str, ...] = ()
    operands: tuple[Value, ...] = ()


def fuse(context: Context) -> None:
    bound = placement.bound_by_colocation(context)

    def is_on_target(node: Node) -> bool:
        return node not in bound and kernels.engine(context, node) is not None

    for node in list(context.graph.nodes.values()):
        if not node.alive or node.op.signature is None or node.role or reads_mutable(node):
            continue
        if node.op.name in layers.FORWARD and context.allows(FUSE_LAYER, [node]):
            _fuse_layer(context, node, is_on_target)
        elif (
            node.op.name in NORMS
            and "Grad" not in node.op.name
            and context.allows(FUSE_BATCH_NORM, [node])
        ):
            _fuse_batch_norm(context, node, is_on_target)


def _sole_reader(value: Value) -> Node | None:
    reader = (
        next(iter(value.users)) if value.has_one_use and not value.node.control_successors else None
    )
    return reader if reader and _is_replaceable(reader, value.node) else None


def _is_replaceable(node: Node, before: Node) -> bool:
    return (
        may_look_through(node, before) and node.device == before.device and not reads_mutable(node)
    )


def _tails(biased: Value) -> Iterator[_Tail]:
    """The longest first."""
    if reader := _sole_reader(biased):
        name, others = reader.op.name, tuple(x for x in reader.inputs if x is not biased)
        if name not in ("Add", "AddV2"):
            yield _Tail(reader, (name,))
        elif shapes.same(others[0].type.shape, biased.type.shape):
            if after := _sole_reader(reader.outputs[0]):
                yield _Tail(after, ("Add", after.op.name), others)
            yield _Tail(reader, ("Add",), others)
    elif not biased.node.role and not biased.node.control_successors:
        yield from _composite_tails(biased)
    yield _Tail(biased.node)


def _composite_tails(x: Value) -> Iterator[_Tail]:
    nearby = list(x.users)
    for node in nearby:
        if node.op.name == "Mul" and _is_replaceable(node, x.node):
            gate = next(
                (v for v in node.inputs if v.node.op.name == "Sigmoid" and v.has_one_use), None
            )
            if gate and x in node.inputs and gate.node.inputs == [x] and len(x.users) == 2:
                yield _Tail(node, ("_MklSwish",))
            found = gelu.match(node)
            if (
                found
                and found.x is x
                and found.is_standard
                and (not found.keeps_tail or activations.is_tail_hidden(node.outputs[0]))
                and found.readers == sum(x.users.values())
            ):
                yield _Tail(node, ("GeluApproximate" if found.cubic else "GeluExact",))
        if len(nearby) < _GELU_NODES and node.outputs and node.outputs[0].has_one_use:
            nearby += node.outputs[0].users


def _fuse_layer(context: Context, layer: Node, is_on_target: Callable[[Node], bool]) -> None:
    accepted, bias = kernels.accepted(context, layer), _sole_reader(layer.outputs[0])
    if (
        not accepted
        or bias is None
        or bias.op.name != "BiasAdd"
        or bias.inputs[0].node is not layer
    ):
        return
    if (bias.op.attr("data_format") == "NCHW") != (layers.channel_axis(layer) != -1):
        return
    for tail in _tails(bias.outputs[0]):
        if tail.steps in accepted and is_on_target(tail.last):
            op = _fused_layer(context, layer, bias, tail)
            if not _needs_newer_release(
                context, op, _fused_layer(context, layer, bias, _Tail(bias))
            ):
                operands = [*layer.inputs, bias.inputs[1], *tail.operands]
                _replace(context, tail.last, op, operands, FUSE_LAYER)
                return


def _needs_newer_release(context: Context, fused: Op, with_bias_alone: Op) -> bool:
    """Fusing an activation saves too little to ask for a newer TensorFlow than the input's."""
    workspace = context.workspace
    own, least = (
        releases.first_version(op, context.target.likely_device) for op in (fused, with_bias_alone)
    )
    return not workspace.options.onednn and own > max(least, workspace.module.producer)


def _fused_layer(context: Context, layer: Node, bias: Node, tail: _Tail) -> Op:
    name, extra = f"_Fused{layer.op.name}", [bias.inputs[1], *tail.operands]
    attrs = {"fused_ops": ("BiasAdd", *tail.steps), "num_args": len(extra), "epsilon": 0.0}
    if name == "_FusedConv2D":
        attrs["TArgs"] = tuple(x.dtype for x in extra)
    if tail.steps == ("LeakyRelu",):
        attrs["leakyrelu_alpha"] = tail.last.op.attr("alpha")
    return _fused(context, name, layer, tail.last, attrs)


def _fuse_batch_norm(context: Context, norm: Node, is_on_target: Callable[[Node], bool]) -> None:
    op, relu = norm.op, _sole_reader(norm.outputs[0])
    engine = kernels.engine(context, norm)
    types = {"gpu": (dtypes.FLOAT32, dtypes.FLOAT16), "onednn": (dtypes.FLOAT32,)}.get(
        engine or "", ()
    )
    if relu is None or relu.op.name != "Relu" or relu.role or op.attr("T") not in types:
        return
    if (
        op.attr("is_training")
        or len(op.attr("data_format")) != 4
        or any(x.users for x in norm.outputs[1:])
        or not is_on_target(relu)
    ):
        return
    attrs = {"activation_mode": "Relu", "U": dtypes.FLOAT32, "is_training": False}
    fused = _fused(context, "_FusedBatchNormEx", norm, relu, attrs)
    _replace(context, relu, fused, norm.inputs, FUSE_BATCH_NORM)


def _fused(context: Context, name: str, first: Node, last: Node, attrs: dict[str, Any]) -> Op:
    signature = signatures.signature(name)
    assert signature is not None
    own = {key: value for key, value in first.op.attrs.items() if key in signature.attr_kinds}
    return context.workspace.ops.get(name, edits.inherited_attrs(last.op) | own | attrs)


def _replace(context: Context, last: Node, op: Op, operands: list[Value], rule: Rule) -> None:
    assert not last.role & Role.PINNED
    edits.replace_op(
        context, last, op, operands, edits.lost_dependencies(context, last, dict.fromkeys(operands))
    )
    context.record(rule, last)
