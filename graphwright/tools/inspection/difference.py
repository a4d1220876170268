"""How two models differ, node by node. Nodes are matched by name, and nothing is run."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from graphwright.formats import bundle, checkpoints, ir_text, startup
from graphwright.formats.model import Kind, Model, Part
from graphwright.ir import Function, Module, Node, Tensor
from graphwright.optimizer.collector import collector_paused
from graphwright.tools.inspection import reading, summary

FORMAT_VERSION = 1

T = TypeVar("T")


@dataclass
class Changes:
    """What was removed, added and changed, as descriptions by name."""

    removed: dict[str, str] = field(default_factory=dict)
    added: dict[str, str] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.removed or self.added or self.changed)


@dataclass
class Difference:
    """How two models differ. It is false if they do not."""

    ops: dict[str, tuple[int, int]]
    """The counts that differ."""
    signatures: Changes
    functions: Changes
    nodes: Changes
    """One in a function is `node@function`. A function that only one model has is left out."""
    variables: Changes
    """By their keys in the checkpoints."""

    def __bool__(self) -> bool:
        return bool(self.signatures or self.functions or self.nodes or self.variables)

    def to_json(self) -> str:
        """Returns what `graphwright diff --json` prints."""
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        return json.dumps(content, indent=2) + "\n"


def compare(first: Model, second: Model, tags: Sequence[str] = ()) -> Difference:
    """Compares two models. `tags` choose among the graphs of a SavedModel."""
    models = first, second
    parts = [startup.tagged(m, tags if m.kind is Kind.SAVED_MODEL else ()) for m in models]
    with collector_paused():
        old, new = map(reading.module_of, models, parts)
        counts = reading.op_counts(old), reading.op_counts(new)
        pairs = {op: (counts[0].get(op, 0), counts[1].get(op, 0)) for op in counts[0] | counts[1]}
        shared = {"", *(old.functions.keys() & new.functions.keys())}
        before, after = _nodes(old, shared), _nodes(new, shared)
        return Difference(
            ops={op: pair for op, pair in pairs.items() if pair[0] != pair[1]},
            signatures=_changes(_signatures(parts[0]), _signatures(parts[1]), str, _texts),
            functions=_changes(old.functions, new.functions, _size, _function_changes),
            nodes=_changes(before, after, lambda node: node.op.written_name, node_changes),
            variables=_changes(_saved(first), _saved(second), str, _texts),
        )


def _changes(
    old: Mapping[str, T],
    new: Mapping[str, T],
    describe: Callable[[T], str],
    differences: Callable[[T, T], Iterator[str]],
) -> Changes:
    shared = ((name, "; ".join(differences(old[name], new[name]))) for name in old if name in new)
    return Changes(
        removed={name: describe(item) for name, item in old.items() if name not in new},
        added={name: describe(item) for name, item in new.items() if name not in old},
        changed={name: text for name, text in shared if text},
    )


def _texts(old: str, new: str, subject: str = "") -> Iterator[str]:
    if old != new:
        yield f"{subject} {old or 'none'} -> {new or 'none'}".strip()


def _signatures(part: Part) -> dict[str, str]:
    def side(ports: list[summary.Port]) -> str:
        return ", ".join(f"{port.key}={port.tensor} {summary.spelled(port)}" for port in ports)

    found = summary.signatures_of(part.header)
    return {name: f"({side(s.inputs)}) gives ({side(s.outputs)})" for name, s in found.items()}


def _size(function: Function) -> str:
    return f"{len(function.source.nodes):,} nodes"


def _function_changes(old: Function, new: Function) -> Iterator[str]:
    """Describes the changes of a function that its nodes do not show."""
    if None in (old.body, new.body) and old.source.encoded != new.source.encoded:
        yield "its definition differs"
    for subject in "arguments", "results", "control_results":
        first, second = (", ".join(n.name for n in getattr(each, subject)) for each in (old, new))
        yield from _texts(first, second, subject)
    yield from _attribute_changes(old.attrs, new.attrs)


def _nodes(module: Module, functions: set[str]) -> dict[str, Node]:
    return {
        f"{node.name}@{name}" if name else node.name: node
        for name, graph in reading.named_graphs(module)
        if name in functions
        for node in graph.nodes.values()
    }


def node_changes(old: Node, new: Node) -> Iterator[str]:
    """Describes each way in which two nodes differ."""
    if old.op.written_name != new.op.written_name:
        yield f"{old.op.written_name} -> {new.op.written_name}"
        return
    yield from _texts(_operands(old), _operands(new), "inputs")
    yield from _texts(old.device, new.device, "device")
    if old.op.attrs != new.op.attrs:
        defaults = old.op.signature.defaults if old.op.signature else {}
        yield from _attribute_changes({**defaults, **old.op.attrs}, {**defaults, **new.op.attrs})


def _operands(node: Node) -> str:
    controls = sorted(f"^{control.name}" for control in node.controls)
    return ", ".join([*(ir_text.operand(value)[1:] for value in node.inputs), *controls])


def _attribute_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        first, second = old.get(key), new.get(key)
        if first == second or _have_same_bits(first, second):
            continue
        a, b = ("unset" if each is None else ir_text.attribute(each) for each in (first, second))
        yield f"{key} {a} -> {b}" if a != b else f"{key} {_gap(first, second)}"


def _are_alike(first: Any, second: Any) -> bool:
    are_readable = all(type(x) is Tensor and x.is_readable for x in (first, second))
    return are_readable and (first.dtype, first.shape) == (second.dtype, second.shape)


def _have_same_bits(first: Any, second: Any) -> bool:
    """Compares two tensors by their elements, as one can be encoded in several ways."""
    if not _are_alike(first, second):
        return False
    are_compact = first.is_compact and second.is_compact
    a, b = (x.stored if are_compact else x.array for x in (first, second))
    return bool(np.array_equal(a, b) if a.dtype == object else a.tobytes() == b.tobytes())


def _gap(first: Any, second: Any) -> str:
    if not _are_alike(first, second) or first.dtype.kind not in ("float", "int", "uint"):
        return "differs"
    with np.errstate(invalid="ignore"):
        return f"differs by up to {np.abs(first.array.astype(float) - second.array).max():.3g}"


def _saved(model: Model) -> dict[str, str]:
    """Describes each saved variable by the checksum in the index, so no weight is read."""
    prefix = checkpoints.prefix_of(model)
    if prefix is None or not bundle.index_file(prefix).exists():
        return {}
    saved = bundle.Bundle(prefix)
    return {
        k: f"{saved.dtype(k)}{list(saved.shape(k))} with checksum {saved.checksum(k):08x}"
        for k in saved
    }
