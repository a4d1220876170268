"""Finds an optimizer's slots, such as Adam's moments, and decides how variables are sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from graphwright.analysis.inference import assume
from graphwright.analysis.traversal import closure
from graphwright.ir import Node, TensorType, Value, dtypes
from graphwright.ops.families import Forwarding
from graphwright.ops.resource_keys import resource_key
from graphwright.ops.sources import FunctionResult
from graphwright.ops.state import (
    Assignment,
    OptimizerUpdate,
    SparseOptimizerUpdate,
    Variable,
    VariableAccess,
    VariableUpdate,
)
from graphwright.passes.sharding.nest import Nest
from graphwright.passes.sharding.request import is_shardable
from graphwright.passes.sharding.rules import strategies_of
from graphwright.passes.sharding.shardings import ANY_SHARDING, Sharded
from graphwright.support.errors import InputError


def _content(variable: Value) -> TensorType:
    return variable.type.held or variable.type


class Slots:
    """The variables of a main graph, and which of them are the slots of which."""

    def __init__(self, nest: Nest, hosted: Mapping[Node, str]) -> None:
        self._nest, self._hosted = nest, hosted
        nodes = [node for node in nest.context.graph.ordered() if isinstance(node.op, Variable)]
        self._aliases = {n.outputs[0]: closure(n.outputs, self._passed_on) for n in nodes}
        self._variables = {x: first for first, each in self._aliases.items() for x in each}
        self._tied: dict[Value, list[Value]] = defaultdict(list)
        """The variables that must be sharded if this one is."""
        first: dict[object, Value] = {}
        for node in nodes:
            self._tie(first.setdefault(resource_key(node), node.outputs[0]), node.outputs[0])
        self._slots: dict[Value, list[Value]] = defaultdict(list)
        """Of each weight."""
        for update in (node for node in nest.nodes() if isinstance(node.op, OptimizerUpdate)):
            self._note_update(update)
        for variable in self._aliases:
            for weight in self._steered_by(variable):
                self._slots[weight].append(variable)

    def _passed_on(self, value: Value) -> Iterator[Value]:
        """Yield the values that are this one in a body, or after an update by reference."""
        for user in value.users:
            if self._nest.bodies(user):
                ports = (port for port in self._nest.ports(user) if port.operand is value)
                yield from (x for port in ports for x in (*port.arguments, port.output) if x)
            elif value is user.inputs[0] and user.outputs and user.outputs[0].is_handle:
                yield user.outputs[0]

    def _tie(self, a: Value, b: Value) -> None:
        self._tied[a].append(b)
        self._tied[b].append(a)

    def _note_update(self, update: Node) -> None:
        taken = zip(update.inputs, update.op.input_dtypes, strict=True)
        written = [self._variables.get(x) for x, dtype in taken if dtype.is_handle]
        weight, *slots = written
        if weight is None or None in slots:
            return
        # Only a dense update of resources can be spelled out, to leave its weight mirrored.
        is_fused = (
            isinstance(update.op, SparseOptimizerUpdate) or weight.dtype is not dtypes.RESOURCE
        )
        for slot in filter(None, slots):
            self._slots[weight].append(slot)
            self._tied[weight].append(slot)
            self._tie(weight if is_fused else slots[0] or slot, slot)

    def _steered_by(self, variable: Value) -> list[Value]:
        """Find the weights of its shape that it updates, if it is read for nothing else."""
        readers = (user for alias in self._aliases[variable] for user in alias.users)
        reads = [x for n in readers if isinstance(n.op, VariableAccess) for x in n.outputs]
        written: dict[Value | None, None] = {}
        for value in (pending := list(dict.fromkeys(reads))):
            for user in (user for user in value.users if user not in self._hosted):
                if isinstance(user.op, VariableUpdate):
                    written[self._variables.get(user.inputs[0])] = None
                elif self._nest.bodies(user):
                    pending += (x for x in self._passed_on(value) if x not in pending)
                elif user.op.elementwise or isinstance(user.op, Forwarding):
                    pending += (x for x in user.outputs if x not in pending)
                else:
                    return []
        shape = _content(variable).shape
        return [x for x in written if x and x is not variable and _content(x).shape == shape]

    def with_slots(self, shards: Mapping[Value, Sharded]) -> dict[Value, Sharded]:
        """Add the slots and the aliases of each sharded variable, or raise `InputError`."""
        found = dict(shards)
        for value, sharding in shards.items():
            if value not in self._aliases:
                continue
            for variable in closure([value], self._tied.__getitem__):
                name = variable.node.name
                if reason := self._obstacle(variable, sharding):
                    raise InputError(f"cannot shard {name!r} on axis {sharding.axis}: {reason}")
                if found.setdefault(variable, sharding) != sharding:
                    raise InputError(
                        f"cannot shard {value.node.name!r} and {name!r} on different axes: "
                        "they are updated together"
                    )
            for slot in self._slots[value]:
                if not self._obstacle(slot, sharding):
                    found.setdefault(slot, sharding)
        return found

    def of_optimizers(self, shards: Mapping[Value, Sharded]) -> dict[Value, Sharded]:
        """Shard the slots of each weight that is not in `shards`, on the first axis that allows."""
        found, count = dict[Value, Sharded](), self._nest.workspace.options.replicas
        for weight, slots in self._slots.items():
            group = closure(slots, self._tied.__getitem__)
            if weight in shards or not is_shardable(weight) or not shards.keys().isdisjoint(group):
                continue
            for axis, size in enumerate(_content(weight).shape or ()):
                is_even = isinstance(size, int) and size and not size % count
                if is_even and not any(self._obstacle(x, Sharded(axis)) for x in group):
                    found |= dict.fromkeys(group, Sharded(axis))
                    break
        return found

    def _obstacle(self, variable: Value, sharding: Sharded) -> str | None:
        """Say why a user of the variable itself, not just of its value, cannot work on a shard."""
        if variable.node in self._hosted:
            return self._hosted[variable.node]
        for value in self._aliases[variable]:
            for user in value.users:
                position = user.inputs.index(value)
                if self._nest.bodies(user) or isinstance(user.op, FunctionResult):
                    continue
                if not (value.dtype is dtypes.RESOURCE or user.op.input_dtypes[position].is_ref):
                    continue
                taken = {strategy.takes[position] for strategy in strategies_of(user)}
                if taken.isdisjoint((sharding, ANY_SHARDING)):
                    return f"{user.name!r} ({user.op.name}) needs all of that axis"
        return None


def shape_assigned_values(shards: Mapping[Value, Sharded]) -> None:
    """A sharded variable has its shape for good, and so has whatever is assigned to it."""
    for variable in (value for value in shards if value.is_handle):
        for user in variable.users:
            if isinstance(user.op, Assignment) and (value := user.inputs[1]).type.shape is None:
                assume(value, value.type.with_shape(_content(variable).shape))
