"""Reduces a model to its signatures and fetches, and the initializers that those need."""

from __future__ import annotations

from collections.abc import Iterable

from graphwright.analysis import calls
from graphwright.analysis.reachability import ancestors
from graphwright.formats import graph_def, linking, references, startup
from graphwright.formats.checkpoints import Saved
from graphwright.formats.model import Part
from graphwright.formats.references import node_name
from graphwright.ir import Graph, Node
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.rewrite import EXACT, declare
from graphwright.surgery import composites, cutting, resources
from graphwright.surgery.draft import Draft
from graphwright.surgery.resources import Resources

REMOVE_UNSERVED = declare("remove_unserved", EXACT, "What no chosen signature needs goes.")
_LOCAL_VARIABLES = "local_variables"


def keep_what_serves(draft: Draft) -> None:
    graph, header = draft.graph, draft.header
    draft.saved = Saved(draft.model, Part([], header), draft.module)
    assets = startup.assets(header)
    at_load = _steps(graph, [*startup.main_ops(header), *_local_initializers(draft)])
    by_hand = _steps(graph, startup.listed(header, startup.TABLE_INITIALIZERS))
    composites.make_loadable(draft)
    _forget_training(draft)
    cutting.cut(graph, draft.ops, draft.options, references.references(header, ()).outputs)
    ends = interface_nodes(draft)
    needed = _with_set_up(draft, ends, [*at_load, *by_hand])

    _keep_collected(header, {node.name for node in ends})
    header.asset_file_def.extend(
        asset for asset in assets if graph.nodes.get(node_name(asset.tensor_info.name)) in needed
    )
    if unneeded := [node for node in graph.nodes.values() if node not in needed]:
        for node in unneeded:
            graph.remove(node)
        draft.context.record(REMOVE_UNSERVED, *unneeded)
    if tables := [node for node in by_hand if node in needed]:
        graph.set_controls(group := draft.add("init_all_tables", "NoOp"), tables)
        header.collection_def[startup.TABLE_INITIALIZERS].node_list.value.append(group.name)
    run_at_load(draft, [node for node in at_load if node in needed])
    calls.drop_unneeded(draft.module)


def interface_nodes(draft: Draft) -> list[Node]:
    """Those that a signature or an option names."""
    graph, options = draft.graph, draft.options
    referred = references.references(draft.header, ())
    signed = [graph.nodes[n] for n in (*referred.inputs, *referred.outputs) if n in graph.nodes]
    asked = {"fetch": options.fetches, "feed": options.feeds, "give a shape": options.shapes}
    return signed + [
        linking.find_named(graph, n, purpose) for purpose in asked for n in asked[purpose]
    ]


def run_at_load(draft: Draft, nodes: list[Node]) -> None:
    """Have the main op wait for these. A loader that finds one leaves the tables to it."""
    graph, header = draft.graph, draft.header
    if not nodes:
        return
    if not startup.main_ops(header):
        tables = startup.listed(header, startup.TABLE_INITIALIZERS)
        nodes = [*nodes, *(graph.nodes[name] for name in tables)]
        header.collection_def[startup.MAIN_OP].node_list.value.append(
            draft.add("init", "NoOp").name
        )
    graph.add_controls(graph.nodes[startup.main_ops(header)[0]], nodes)


def _local_initializers(draft: Draft) -> list[str]:
    """No checkpoint holds these variables, and nothing would be left to set them with."""
    if startup.main_ops(draft.header) or _LOCAL_VARIABLES not in draft.header.collection_def:
        return []
    blobs = draft.header.collection_def[_LOCAL_VARIABLES].bytes_list.value
    named = (name for blob in blobs for name in references.names_within(blob, draft.graph.nodes))
    return [name for name in named if draft.graph.nodes[name].op.name.startswith("Assign")]


def _steps(graph: Graph, names: Iterable[str]) -> list[Node]:
    """The nodes that do the work of these groups."""
    pending = list(dict.fromkeys(graph.nodes[name] for name in names if name in graph.nodes))
    seen = set(pending)
    for node in pending:
        if node.op.name == "NoOp":
            pending += (control for control in node.controls if control not in seen)
            seen.update(node.controls)
    return [node for node in pending if node.op.name != "NoOp"]


def _with_set_up(draft: Draft, ends: list[Node], steps: list[Node]) -> set[Node]:
    """What the ends need, with each step that touches one of their resources, and so on."""
    found, needed = Resources(draft.module), ancestors(ends)
    used = found.touched_by(needed)
    waiting = {step: found.touched_by(ancestors([step])) for step in steps}
    while due := [step for step, touched in waiting.items() if not used.isdisjoint(touched)]:
        needed |= ancestors(due)
        used = used.union(*map(waiting.pop, due))
    # A function may name a resource that only its twin in the main graph is restored through.
    return needed | ancestors(n for n in draft.graph.nodes.values() if resources.key_of(n) in used)


def _forget_training(draft: Draft) -> None:
    header = draft.header
    for field in "saver_def", "object_graph_def", "asset_file_def":
        header.ClearField(field)
    header.meta_info_def.ClearField("function_aliases")
    for key in set(header.signature_def) - startup.signatures(header).keys():
        del header.signature_def[key]
    graph_def.forget_registered_gradients(draft.module)


def _keep_collected(header: MetaGraphDef, ends: set[str]) -> None:
    """Programs find inputs and outputs through collections, so those entries stay."""
    own = (startup.MAIN_OP, startup.LEGACY_INIT_OP, startup.TABLE_INITIALIZERS)
    for key, collection in list(header.collection_def.items()):
        kept = [name for name in collection.node_list.value if node_name(name) in ends]
        if kept and key not in own:
            collection.node_list.value[:] = kept
        else:
            del header.collection_def[key]
