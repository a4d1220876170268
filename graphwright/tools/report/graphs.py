"""Packs the paired graphs into the rows that the page's model.js unpacks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from graphwright.analysis.calls import CallGraph
from graphwright.config.options import Options
from graphwright.formats import ir_text, references, startup
from graphwright.formats.model import Model, Part
from graphwright.ir import Module, Node, Op
from graphwright.ops.sources import Const, Identity
from graphwright.ops.state import ReadVariableOp, Variable
from graphwright.optimizer import costing
from graphwright.optimizer.meta import Optimized
from graphwright.tools.inspection import reading
from graphwright.tools.inspection.history import INLINED, History, PartHistory
from graphwright.tools.inspection.opening import Placed
from graphwright.tools.inspection.pairing import GraphPair, NodePair, Pairing
from graphwright.tools.inspection.reasons import Explainer

_RUNS, _WORKS, _IS_WEIGHT = 1, 2, 4


class Packer:
    """Texts and reasons repeat, so each is stored once and goes by its number."""

    def __init__(self) -> None:
        self._texts: dict[object, int] = {}
        self._of_ops: dict[Op, tuple[int, int]] = {}
        self._of_types: dict[object, int] = {}

    def pack(
        self, original: Model, optimized: Optimized, options: Options, history: History | None
    ) -> dict[str, Any]:
        """Pack all parts of a model. The result is drawn as the passes have left it."""
        result, graphs = optimized.for_file, list[dict[str, Any]]()
        originals = [(part, _typed(original, part)) for part in original.parts]
        for number, ((before, old), after) in enumerate(zip(originals, result.parts, strict=True)):
            part = history.parts[number] if history else None
            new = part.module if part else _typed(result, after)
            fetched = {*_outputs(before), *_outputs(after), *options.fetches, *options.renames}
            fetched |= set(optimized.report.fetches) - set(startup.main_ops(after.header))
            pairing = Pairing(old, new, set(map(references.node_name, fetched)), part)
            tags = ",".join(before.header.meta_info_def.tags) * (len(original.parts) > 1)
            called, explain = CallGraph(old).needed(), self._explaining(history, part)
            main, *others = (self._graph(each, tags, called, explain) for each in pairing.graphs)
            main["outputs"] = _outputs(before, costing.signature_of(before.header, options))
            graphs += main, *others
        costing.settle(optimized.report, originals)
        return {"graphs": graphs, "texts": list(self._texts), "inlined": INLINED}

    def _text(self, text: object) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def _explaining(
        self, history: History | None, part: PartHistory | None
    ) -> Callable[[NodePair], int]:
        if not (history and part and part.workspace):
            return lambda _: self._text(())
        explainer = Explainer(part.workspace, history.rules)
        of_node = functools.cache(lambda context, node: tuple(explainer.of(context, node)))

        def explain(pair: NodePair) -> int:
            context = part.graphs[pair.graph].context if pair.graph else None
            return self._text(of_node(context, pair.after.node) if pair.after else ())

        return explain

    def _graph(
        self, graph: GraphPair, tags: str, called: set[str], explain: Callable[[NodePair], int]
    ) -> dict[str, Any]:
        numbers: dict[NodePair | Placed | None, int] = {}
        for number, pair in enumerate(graph.nodes):
            numbers[pair] = numbers[pair.before] = numbers[pair.after] = number
        numbers[None] = -1

        def side(placed: Placed | None, name: str) -> list[Any] | int:
            if placed is None:
                return 0
            node = placed.node
            flags = (
                _RUNS * placed.runs
                | _WORKS * costing.does_work(node)
                | _IS_WEIGHT * _is_weight(node)
            )
            row = [*self._described(node), flags, [numbers[each] for each in placed.inputs]]
            controls, functions = [numbers[each] for each in placed.controls], node.op.functions
            if controls or functions or node.device or placed.name != name:
                opens = placed.opens.name if placed.opens else ""
                row += controls, self._text(node.device), functions, opens, placed.name
            return row

        def row(pair: NodePair) -> list[Any]:
            first = pair.before or pair.after
            assert first is not None
            events = [[self._text(event[:4]), numbers[other]] for event, other in pair.events]
            scope, slash, last = first.name.rpartition("/")
            names = self._text(pair.scope), self._text(scope + slash), last
            sides = side(pair.before, first.name), side(pair.after, first.name)
            return [*names, *sides, events, explain(pair)]

        return {
            "tags": tags,
            "names": [function and function.name for function in (graph.before, graph.after)],
            "runs": graph.runs,
            "called": graph.before is None or graph.before.name in called,
            "nodes": list(map(row, graph.nodes)),
        }

    def _described(self, node: Node) -> tuple[int, int, int]:
        """Give the texts of a node's op, attributes and types."""
        if (op := node.op) not in self._of_ops:
            self._of_ops[op] = self._text(op.written_name), self._text(ir_text.attributes(node))
        if (key := (op.output_dtypes, *[x.type for x in node.outputs])) not in self._of_types:
            self._of_types[key] = self._text(ir_text.types(node))
        return *self._of_ops[op], self._of_types[key]


def _is_weight(node: Node) -> bool:
    """Whether it is a constant, a variable or a plain read of one, and something reads it."""
    op, held = node.op, (Const, Variable)
    is_read = isinstance(op, ReadVariableOp) or (
        type(op) is Identity and isinstance(node.inputs[0].node.op, held) and not node.controls
    )
    return (is_read or isinstance(op, held)) and node.has_readers


def _typed(model: Model, part: Part) -> Module:
    reading.infer_types(module := reading.module_of(model, part))
    return module


def _outputs(part: Part, only: str | None = None) -> list[str]:
    """Name the output nodes of all signatures, or of one."""
    signatures = (each for k, each in startup.signatures(part.header).items() if only in (None, k))
    outputs = (info for each in signatures for info in each.outputs.values())
    return [references.node_name(name) for info in outputs for name, _ in references.tensors(info)]
