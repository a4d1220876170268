"""Turns the variables that are only read into constants.

A variable that stays gets its value from a constant, by an initializer. So a frozen model needs no
checkpoint, unless its weights are too large for one protobuf message.
"""

from __future__ import annotations

from collections import defaultdict

from graphwright import limits
from graphwright.analysis import calls
from graphwright.analysis.reachability import ancestors
from graphwright.errors import InputError
from graphwright.formats import restoring, startup, wire
from graphwright.formats.checkpoints import Saved
from graphwright.ir import Node, ShapeAttr, Tensor
from graphwright.ops.state import Variable, updates_variable
from graphwright.phrases import listing, scaled
from graphwright.rewrite import EXACT, declare, edits
from graphwright.surgery import resources, saver, slicing
from graphwright.surgery.by_value import Converter, Held
from graphwright.surgery.draft import Draft
from graphwright.surgery.handles import Handles
from graphwright.surgery.saver import State

FREEZE_VARIABLE = declare(
    "freeze_variable", EXACT, "A variable becomes a constant of its saved value."
)
_USABLE = 15 / 16
"""Of a message's greatest size. The rest is room for what the passes add."""
_USED_ONCE_SPLIT = 1 / 16
"""A model that needs a checkpoint anyway loads far faster from there."""
_TOO_LARGE = "with the others it would pass protobuf's limit of 2 GiB"


def freeze(draft: Draft) -> None:
    saved, flows = draft.saved, Handles(draft.module)
    assert saved is not None
    twins: dict[resources.Key, list[Node]] = defaultdict(list)
    for node in draft.graph.nodes.values():
        if key := resources.key_of(node):
            twins[key].append(node)
    shared = resources.Resources(draft.module)
    at_load = shared.touched_by(_loading_nodes(draft))
    reasons = _reasons_to_stay(draft, flows, twins, shared)
    states = {
        key: state
        for key, nodes in twins.items()
        if (state := _state(draft, saved, nodes, key in at_load and key in reasons))
    }
    outside = _too_large(draft, states)
    reasons = dict.fromkeys(outside, _TOO_LARGE) | reasons
    # An initializer that meets saved contents must come after them, as it does after a saver.
    outside += [key for key in states if key in reasons and key in at_load and key not in outside]
    outside += [key for key in states if key not in outside and not _is_readable(states[key])]
    _check_fits_output(draft, [states[key] for key in outside])

    held: Held = {}
    setters = []
    for key, state in states.items():
        if key in outside:
            continue
        values = [Tensor.of(saved.read(each, state.node.name)) for each in state.sources]
        if key in reasons or not isinstance(state.node.op, Variable):
            setters.append(restoring.set_to(draft.graph, state.node, values, draft.ops))
            continue
        for node in twins[key]:
            held[node.outputs[0]] = values[0].dtype, ShapeAttr(values[0].shape)
            draft.graph.set_op(node, draft.ops.constant(values[0]))
    if frozen := [value.node for value in held]:
        Converter(draft.context.workspace, flows).convert(draft.graph, held)
        _release_colocated(draft, frozen)
        calls.drop_unneeded(draft.module)
        draft.context.record(FREEZE_VARIABLE, *frozen)
        size = sum(value.stored_bytes for value in {node.op.attrs["value"] for node in frozen})
        draft.note(
            f"{scaled(size, 'B')} of variables became constants, which count as the graph's bytes"
        )
    if outside:
        saver.add_saver(draft, [states[key] for key in outside])
    slicing.run_at_load(draft, setters)
    _explain(draft, {twins[key][0]: reason for key, reason in reasons.items()})


def _loading_nodes(draft: Draft) -> set[Node]:
    names = startup.main_ops(draft.header) + startup.listed(
        draft.header, startup.TABLE_INITIALIZERS
    )
    return ancestors(draft.graph.nodes[name] for name in names)


def _reasons_to_stay(
    draft: Draft,
    flows: Handles,
    twins: dict[resources.Key, list[Node]],
    shared: resources.Resources,
) -> dict[resources.Key, str]:
    named_inside = shared.within_callees(draft.graph.nodes.values())
    ends = set(slicing.interface_nodes(draft))
    reasons = {}
    for key, nodes in twins.items():
        for node in (node for node in nodes if isinstance(node.op, Variable)):
            aliases, obstacle = flows.follow(node.outputs[0])
            is_handle = node.op.name == "VarHandleOp"
            if obstacle is not None:
                does = "writes it" if updates_variable(obstacle.op.name) else "takes it whole"
                reasons[key] = f"{obstacle.op.name} {does}"
            elif key in named_inside:
                reasons[key] = "a function refers to it by its name"
            elif is_handle and any(
                value.node in ends and _is_plain(value.node) for value in aliases
            ):
                reasons[key] = "its handle is an input or an output"
    return reasons


def _is_plain(node: Node) -> bool:
    """A loop returns every handle that it takes, but is fetched for its other results."""
    return len(node.outputs) == 1


def _state(draft: Draft, saved: Saved, twins: list[Node], is_initialized: bool) -> State | None:
    """What the checkpoint holds for a resource. Raises if that is not what the graph needs."""
    for node in twins:
        if node.name in saved:
            saved.shape(node.name)
        if sources := saved.sources(node.name):
            size = sum(saved.size(source, node.name) for source in sources)
            return State(node, sources, tuple(saved.bundle.dtype(s.key) for s in sources), size)
    node = twins[0]
    if node.name in saved.restored.others:
        raise InputError(
            f"cannot freeze it: its saver restores {node.name!r} ({node.op.name}) in a way that "
            "graphwright cannot follow"
        )
    if not isinstance(node.op, Variable) or is_initialized:
        return None
    if saved.prefix is None:
        raise InputError(
            f"freezing needs the value of the variable {node.name!r}; give --checkpoint"
        )
    raise InputError(
        f"{saved.bundle.index}: it has no value for the variable {node.name!r}. "
        "Is it another model's checkpoint?"
    )


def _is_readable(state: State) -> bool:
    return all(dtype.numpy is not None for dtype in state.dtypes)


def _too_large(draft: Draft, states: dict[resources.Key, State]) -> list[resources.Key]:
    """The largest, if all would not fit. Only the checkpoint's index is read."""
    size = sum(wire.size(part.graph) for part in draft.model.parts)
    if size + sum(state.size for state in states.values()) <= _USABLE * limits.MAX_MESSAGE_BYTES:
        return []
    ordered = sorted(states, key=lambda key: states[key].size)
    room = _USED_ONCE_SPLIT * limits.MAX_MESSAGE_BYTES
    return [key for key in ordered if (size := size + states[key].size) > room]


def _check_fits_output(draft: Draft, outside: list[State]) -> None:
    if draft.is_for_one_file and outside:
        names, size = [state.node.name for state in outside], sum(state.size for state in outside)
        raise InputError(
            f"one file, of at most 2 GiB, cannot hold it: {scaled(size, 'B')} must stay in a "
            f"checkpoint ({listing(names, 3)}). Name a folder as the output"
        )
    if draft.is_for_one_file and draft.model.folder and draft.header.asset_file_def:
        files = listing([asset.filename for asset in draft.header.asset_file_def], 3)
        raise InputError(f"it needs its assets ({files}), so name a folder as the output")


def _release_colocated(draft: Draft, frozen: list[Node]) -> None:
    """Nothing has to stay with a constant."""
    gone = {f"loc:@{node.name}" for node in frozen}
    for node in draft.graph.nodes.values():
        groups = node.op.colocation_groups
        if node.op.signature and not gone.isdisjoint(groups):
            others = tuple(group for group in groups if group not in gone)
            edits.set_attrs(draft.context, node, _class=others or None)


def _explain(draft: Draft, reasons: dict[Node, str]) -> None:
    for node, reason in reasons.items():
        draft.context.skip(node, f"it stays a variable, as {reason}")
    if initializers := startup.initializers(draft.header):
        draft.note(
            f"Run the node {initializers[0]} once before the first request. A SavedModel's loader "
            + ("does that itself" if startup.main_ops(draft.header) else "may leave that to you")
        )
