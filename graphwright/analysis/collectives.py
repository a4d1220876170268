"""Groups collective nodes into instances, and finds those that would fail or deadlock."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from graphwright.analysis.devices import device_rank
from graphwright.analysis.traversal import find_cycle, skip_identities, topological_sort
from graphwright.ir import Array, Effect, Node, Role, ShapeError, Unsupported, Value, shapes
from graphwright.ir.graph import is_back_edge
from graphwright.ops.collectives import AssignGroup, Collective, Communicator, Exchange, group_of
from graphwright.ops.sources import Const
from graphwright.support.errors import InputError

_MAX_KEY_DEPTH = 8


@dataclass(eq=False)
class Instance:
    """One exchange among the devices of a group."""

    group: Hashable
    key: Hashable
    members: list[Node] = field(default_factory=list)
    """By rank."""
    sizes: set[int | None] = field(default_factory=set)
    """The size of the group, as each member states it."""

    @property
    def op(self) -> Collective:
        """The op of its first member."""
        op = self.members[0].op
        assert isinstance(op, Collective)
        return op

    @property
    def is_complete(self) -> bool:
        """Whether it has as many members as each of them states."""
        return self.sizes == {len(self.members)}

    @property
    def is_computed(self) -> bool:
        """Whether only a run can tell who takes part."""
        return None in self.sizes or isinstance(self.group, Value) or isinstance(self.key, Value)

    def __str__(self) -> str:
        return f"the collective {self.members[0].name!r} (group {self.group}, instance {self.key})"


class Membership(NamedTuple):
    """The group and the instance that a node takes part in, and its rank there."""

    group: Hashable
    size: int | None
    key: Hashable
    rank: tuple[Any, ...]


def communicator_membership(key: int, rank: int, size: int, assignment: Array) -> Membership:
    """Decode a communicator. Its ops have no instance key, and match in the order they run."""
    if not assignment.size:
        return Membership(key, size, "", (rank,))
    _, row = group_of(assignment, rank)
    return Membership((key, *row), len(row), "", (row.index(rank),))


def instances(ordered: Iterable[Node]) -> list[Instance]:
    """Group the collective nodes. If devices reuse a key, their second uses match."""
    found: dict[Hashable, Instance] = {}
    ranks: dict[Node, tuple[Any, ...]] = {}
    uses: Counter[Hashable] = Counter()
    for node in ordered:
        if isinstance(node.op, Collective):
            group, size, key, ranks[node] = _membership(node, node.op)
            uses[group, key, ranks[node]] += 1
            rendezvous = group, key, uses[group, key, ranks[node]]
            instance = found.get(rendezvous) or found.setdefault(rendezvous, Instance(group, key))
            instance.members.append(node)
            instance.sizes.add(size)
    for instance in found.values():
        instance.members.sort(key=ranks.__getitem__)
    return list(found.values())


def _membership(node: Node, op: Collective) -> Membership:
    handle = op.setting("communicator", node.inputs)
    if handle is None:
        names = "group_key", "group_size", "instance_key"
        group, size, key = (_key(op.setting(name, node.inputs)) for name in names)
        return Membership(group, size if type(size) is int else None, key, device_rank(node.device))
    handle = skip_identities(handle)
    if isinstance(handle.node.op, Communicator):
        *numbers, assignment = map(_constant, (*handle.node.inputs, node.inputs[2]))
        try:
            key, rank, size = (int(np.asarray(number).item()) for number in numbers)
            return communicator_membership(key, rank, size, np.asarray(assignment, int))
        except (TypeError, ValueError):
            pass
    return Membership(handle, None, "", ())


def _key(given: int | Value) -> Hashable:
    """Evaluate a key. Members whose key is their operand's size match if their shapes do."""
    if isinstance(given, int):
        return given
    if (known := _constant(given)) is not None and known.size == 1:
        return int(known.item())
    return "by size" if given.node.op.name == "Size" else given


def _constant(value: Value, depth: int = 0) -> Array | None:
    node, op = value.node, value.node.op
    if node.role & Role.FED or depth > _MAX_KEY_DEPTH:
        return None
    if isinstance(op, Const):
        return op.value.array if op.value.is_readable else None
    if not (isinstance(op, AssignGroup) or (op.effect is Effect.NONE and op.has_kernel)):
        return None
    operands = []
    for operand in node.inputs:
        operands.append(_constant(operand, depth + 1))
        if operands[-1] is None:
            return None
    try:
        results = op.run(*operands)
    except (Unsupported, ValueError, TypeError):
        return None
    return np.asarray(results[value.index] if isinstance(results, list) else results)


def faults(ordered: Sequence[Node]) -> Iterator[str]:
    """Say why running just these nodes could fail or never end. Known types are used."""
    found = instances(ordered)
    if not found:
        return
    unknown = {instance.group for instance in found if instance.is_computed}
    groups: dict[Hashable, list[Instance]] = defaultdict(list)
    for instance in found:
        if instance.group not in unknown:
            groups[instance.group].append(instance)
    for group in groups.values():
        devices = {device_rank(n.device): n.device for i in group for n in i.members}
        sizes = set().union(*(instance.sizes for instance in group))
        if len(sizes) > 1:
            yield f"{group[0]} is in a group whose size is given as {sorted(map(str, sizes))}"
            continue
        for instance in group:
            if fault := _absence(instance, devices) or _disagreement(instance):
                yield f"{instance} {fault}"
    contracted = Contracted(ordered, found)
    if contracted.has_cycle:
        leaders = {instance.members[0]: instance for instance in found}
        first, *others = (leaders[n] for n in find_cycle(contracted.edges) if n in leaders)
        other = f"it and {others[0]}" if others else "their collectives"
        yield f"{first} can never run: its members reach {other} in different orders"


def require_no_deadlock(ordered: Sequence[Node]) -> None:
    """Raise an `InputError` for the first of the `faults`."""
    if fault := next(faults(ordered), None):
        raise InputError(f"the run could never end: {fault}")


def _absence(instance: Instance, devices: dict[Any, str]) -> str | None:
    (size,), count = instance.sizes, len(instance.members)
    assert size is not None
    if count > size or len(devices) > size:
        return f"has a group of size {size}, but {max(count, len(devices))} devices use that group"
    present = {device_rank(node.device) for node in instance.members}
    if count < size and (absent := [name for rank, name in devices.items() if rank not in present]):
        return f"has no member on {absent[0]}"
    # The rest of the group may be in other processes' graphs, or in other calls of a function.
    is_local = all(name and rank[0] == "localhost" for rank, name in devices.items())
    return f"has {count} of its {size} members" if count < size and is_local else None


def _disagreement(instance: Instance) -> str | None:
    ops: list[Any] = [node.op for node in instance.members]
    if any(op.agreement != instance.op.agreement for op in ops):
        return "has members that differ in their op, element type, merge op or final op"
    senders = sum(op.sends for op in ops)
    if instance.op.kind is Exchange.BROADCAST and (senders > 1 or instance.is_complete > senders):
        return f"has {senders} senders"
    shape = None
    for node, op in zip(instance.members, ops, strict=True):
        own = (node.inputs if op.sends else node.outputs)[0].type.shape
        try:
            shape = shapes.merge_shapes(shape, own)
        except ShapeError as error:
            return f"has members whose shapes differ: {error}"
    return None


class Contracted:
    """The graph with each instance contracted into its first member.

    No member ends before all have started, so a cycle in this graph is a deadlock.
    """

    def __init__(self, ordered: Sequence[Node], found: Iterable[Instance]) -> None:
        leader = {node: node for node in ordered}
        leader |= {node: instance.members[0] for instance in found for node in instance.members}
        self.edges = [
            (leader[source], leader[node])
            for node in ordered
            for source in node.predecessors()
            if source in leader and not is_back_edge(source, node)
        ]
        self.successors: dict[Node, list[Node]] = defaultdict(list)
        for source, target in self.edges:
            self.successors[source].append(target)
        nodes = [node for node in ordered if leader[node] is node]
        self.order = topological_sort(nodes, self.edges)
        """Breadth first, which is roughly the order in which the nodes become ready."""
        self.has_cycle = len(self.order) < len(nodes)
