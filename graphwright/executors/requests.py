"""Chooses what to run when the user does not say: a model's signatures, or else its sinks."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.analysis.reachability import ancestors
from graphwright.executors.program import Program
from graphwright.formats import linking, references, startup
from graphwright.ir import Effect, Shape
from graphwright.ops.runtime import Restore, TableInitializer
from graphwright.ops.state import Assign


class Request(NamedTuple):
    """The fetches and feeds of one run."""

    fetches: list[str]
    feeds: dict[str, Shape | None]
    """The tensors to feed even if they are not placeholders, with their stated shapes."""


def signatures(program: Program) -> dict[str, Request]:
    """Make a request of each signature that has outputs."""
    found = {}
    for key, signature in sorted(program.part.header.signature_def.items()):
        inputs, outputs = (
            [entry for name in sorted(side) for entry in references.tensors(side[name])]
            for side in (signature.inputs, signature.outputs)
        )
        if key != startup.INIT_SIGNATURE and outputs:
            fetches = list(dict.fromkeys(name for name, _ in outputs))
            found[key] = Request(fetches, {name: shape.dims for name, shape in inputs})
    return found


def sinks(program: Program) -> list[str]:
    """Name the nodes that nothing uses, apart from those of the saver."""
    saver = program.part.header.saver_def
    own = {references.node_name(name) for name in (saver.save_tensor_name, saver.restore_op_name)}
    return [
        node.name
        for node in program.module.main.nodes.values()
        if not (node.has_readers or node.control_successors or node.name in own)
        and (node.op.effect is not Effect.SOURCE or node.op.name == "_Retval")
    ]


def initializer_kind(program: Program, fetch: str) -> str | None:
    """Say whether a fetch initializes `variables` or `tables`, or return None if neither."""
    root = linking.find_named(program.module.main, fetch, "fetch").op
    if root.output_dtypes and not isinstance(root, Assign):
        return None
    subgraph = program.subgraph((), [fetch])
    nodes = program.reachable_nodes(subgraph)
    assignments = [node for node in nodes if isinstance(node.op, Assign)]
    # An update such as `v.assign(v + 1)` is no initializer: its value comes from the variable.
    is_update = any(n.inputs[0].node in ancestors([n.inputs[1].node]) for n in assignments)
    if is_update or subgraph.unfed() or any(node.op.is_written_as(Restore) for node in nodes):
        return None
    if assignments:
        return "variables"
    return "tables" if any(node.op.is_written_as(TableInitializer) for node in nodes) else None
