"""Makes the two forms of a frozen model: one for a single file, and one for a folder."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from graphwright.analysis import calls
from graphwright.analysis.reachability import ancestors
from graphwright.config.options import Options
from graphwright.formats import graph_def, object_graph, references, savers, wire
from graphwright.formats.model import Forms, Model, Part
from graphwright.formats.object_graph import Exports
from graphwright.formats.references import node_name
from graphwright.ir import Graph, Module, Node, Role, Tensor, dtypes
from graphwright.ir.module import referenced_names
from graphwright.ops import OpTable
from graphwright.optimizer import function_names, preparation
from graphwright.optimizer.attempt import node_count
from graphwright.optimizer.outcome import Report
from graphwright.passes.packaging import weights
from graphwright.passes.packaging.objects import ObjectGraphBuilder
from graphwright.passes.packaging.outlining import OutliningError
from graphwright.passes.sharding import direct
from graphwright.passes.surgery import composites, endpoints
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.support.phrases import scaled


def forms(frozen: Model, optimized: Module | None, options: Options, report: Report) -> Forms:
    """Package the result of the passes, and have the report say what that did.

    Its graph is `optimized`, unless another process has made it.
    """
    folder = _Package(frozen, optimized, options)
    file = folder.for_file()
    try:
        packaged = folder.for_folder()
    except OutliningError as error:
        report.warnings.append(endpoints.signatures_only(str(error)))
        folder = _Package(frozen, optimized, options)
        composites.make_loadable(folder.header, report.warnings.append, report.notes.append)
        folder.drop_endpoints([])
        packaged = folder.for_folder()
    result = Forms(file, packaged)
    for names in report.fetches, report.feeds:  # Those of private signatures have gone.
        names[:] = [name for name in names if node_name(name) in folder.module.main.nodes]
    if folder.weight_bytes:
        report.notes.append(
            f"In a SavedModel, {scaled(folder.weight_bytes, 'B')} of weights are read-only "
            "variables, which load faster than constants; --constant-budget keeps more in the graph"
        )
    if result.like_input is result.folder:
        report.nodes_after = node_count(folder.module)
        report.bytes_after = wire.size(result.folder.encode(frozen.kind))
    return result


class _Package:
    """A copy of the optimized graph and its header, on its way to one form."""

    def __init__(self, frozen: Model, optimized: Module | None, options: Options) -> None:
        self._frozen, self._optimized, self._options = frozen, optimized, options
        self._ops, (part,) = OpTable(), frozen.parts
        self.header: MetaGraphDef = copy.deepcopy(part.header)
        self._exports = Exports.taken_from(self.header)
        self.weight_bytes = 0
        if optimized is None:
            self.module = graph_def.read(part.graph_bytes, self._ops)
        else:
            self.module = graph_def.reread(optimized, self._ops)
        referred = references.references(self.header, self.module.main.nodes)
        fed = {*referred.inputs, *referred.feedable, *map(node_name, options.feeds)}
        for node in self.module.main.nodes.values():
            node.role = Role.KEPT | (Role.FED if node.name in fed else 0)  # So its hint is written.

    def for_file(self) -> Model:
        """Make the form without an object graph or stored weights. This copy is not changed."""
        if not self._private_nodes():
            part = Part(self._frozen.parts[0].graph, copy.deepcopy(self.header))
            return self._frozen.with_parts([part])
        other = _Package(self._frozen, self._optimized, self._options)
        other.drop_endpoints([])
        return self._frozen.with_parts([other._written()])

    def for_folder(self) -> Model:
        """Make the form with a checkpoint and, if the original had one, an object graph."""
        module, ops, header = self.module, self._ops, self.header
        before = function_names.snapshot(module)
        stored = weights.Stored(set(self._frozen.kept_keys or ()))
        if self._exports:
            stored.add_initial_values(module.main, header)
        self.weight_bytes = weights.store(module, ops, self._options, stored)
        saved = [*savers.remove(module, header.saver_def), *stored.variables]
        if self._exports:
            builder = ObjectGraphBuilder(module, ops, header, self._exports, saved)
            twin = np.array(builder.build(), object)
            for function in module.functions.values() if self._options.replicas > 1 else ():
                direct.replace_collectives(function.body or Graph(), ops)
            stored.tensors[object_graph.CHECKPOINT_KEY] = Tensor.of(twin, dtypes.STRING)
            header.object_graph_def.CopyFrom(builder.objects)
            module.exported |= set(builder.objects.concrete_functions)
            self.drop_endpoints([*builder.constants, *(each.node for each in saved)])
        elif stored.variables:
            savers.list_variables(module.main, ops, header, stored.variables)
        if saved:
            savers.add(module.main, ops, header.saver_def, saved)
        names = function_names.rename_changed(module, ops, before)
        if header.HasField("object_graph_def"):
            object_graph.rename_functions(header.object_graph_def, names)
        return replace(self._frozen, parts=[self._written()], stored=stored.tensors)

    def _private_nodes(self, needed: Iterable[Node] = ()) -> set[Node]:
        """Find the nodes of the main graph that only Python's functions need."""
        nodes, referred = self.module.main.nodes, references.references(self.header, ())
        signatures = self._exports.endpoints.values() if self._exports else ()
        sides = (side for each in signatures for side in (each.inputs, each.outputs))
        private = ancestors(nodes[node_name(x.name)] for side in sides for x in side.values())
        names = [*referred.inputs, *referred.outputs, *referred.feedable, *referred.structural]
        names += map(node_name, (*self._options.fetches, *self._options.feeds))
        others = [node for node in nodes.values() if node not in private]
        return private - ancestors([*others, *needed, *(nodes[k] for k in names if k in nodes)])

    def drop_endpoints(self, needed: Iterable[Node]) -> None:
        """Remove from the main graph what only Python's functions need, but for these nodes."""
        for node in self._private_nodes(needed):
            self.module.main.remove(node)
        calls.drop_unneeded(self.module)
        self._exports = None

    def _written(self) -> Part:
        graphs = self.module.graphs()
        for graph in graphs:
            preparation.repair_colocation(graph, self._ops)
        op_names = (name for graph in graphs for name in referenced_names(graph))
        return Part([], self.header).with_graph(graph_def.write(self.module), op_names)
