"""What to run of a model when the user does not say: its signatures, or else its ends."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from graphwright.analysis.reachability import ancestors
from graphwright.executors.dependence import Dependence
from graphwright.executors.program import Program
from graphwright.formats import references, startup
from graphwright.ir import Effect, Node, Shape
from graphwright.ops.sources import Placeholder

_SETTING_UP = ("Assign", "AssignVariableOp")
_FILLING = ("InitializeTable", "LookupTableImport")


class Request(NamedTuple):
    fetches: list[str]
    feeds: dict[str, Shape | None]
    """Those that must be fed even if they are no placeholders, with the shapes that are stated."""


def signatures(program: Program) -> dict[str, Request]:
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


def ends(program: Program) -> list[str]:
    """The nodes that nothing uses, savers aside."""
    saver = program.part.header.saver_def
    own = {references.node_name(name) for name in (saver.save_tensor_name, saver.restore_op_name)}
    return [
        node.name
        for node in program.module.main.nodes.values()
        if not (node.has_readers or node.control_successors or node.name in own)
        and (node.op.effect is not Effect.SOURCE or node.op.name == "_Retval")
    ]


def unfed(program: Program, feeds: Iterable[str], fetches: Iterable[str]) -> list[Node]:
    """The placeholders that these fetches still need."""
    needed = Dependence(program.module, feeds).needed(fetches)
    found = [node for node in needed if isinstance(node.op, Placeholder) and not node.inputs]
    return sorted(found, key=lambda node: node.name)


def sets_up(program: Program, fetch: str) -> str | None:
    """For an initializer, what it gives first values to: `variables` or `tables`."""
    dependence = Dependence(program.module)
    node = dependence.source(fetch)
    if (
        node is None
        or (node.outputs and node.op.name not in _SETTING_UP)
        or unfed(program, (), [fetch])
    ):
        return None
    nodes = dependence.running([fetch])
    names = {node.op.name for node in nodes}
    if any(name.startswith("Restore") for name in names):
        return None
    # An update such as `v.assign(v + 1)` is no initializer: its value comes from the variable.
    assignments = (node for node in nodes if node.op.name in _SETTING_UP)
    if any(node.inputs[0].node in ancestors([node.inputs[1].node]) for node in assignments):
        return None
    if not names.isdisjoint(_SETTING_UP):
        return "variables"
    return "tables" if any(name.startswith(_FILLING) for name in names) else None
