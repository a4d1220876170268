"""Sharding propagation: picks a way for each node, and so a form for each value.

Forwards, a node keeps its operands as they are where it can. Backwards, a node whose readers would
each cut their own block from its result computes just that block.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from graphwright.errors import InputError
from graphwright.ir import Dim, DType, Effect, Node, Role, Symbolic, TensorType, Value, dtypes
from graphwright.ir.sizes import nbytes
from graphwright.ops.random import Sample
from graphwright.ops.state import Assignment, Variable
from graphwright.parallel.forms import (
    AS_IT_IS,
    HOST,
    RESERVE,
    SUM,
    WHOLE,
    Form,
    Partial,
    Sizes,
    Split,
    Way,
)
from graphwright.parallel.request import dim_of, is_splittable
from graphwright.parallel.rules import rule_of, ways_of
from graphwright.rewrite import Context

_LIKELY_SIZE = 64
"""What an unknown size counts as when two exchanges are compared."""


def _uniform(node: Node, form: Form) -> Way:
    return Way([form] * len(node.inputs), [form] * len(node.outputs))


def _is_variable(dtype: DType) -> bool:
    return dtype.is_ref or dtype is dtypes.RESOURCE


def _retype(value: Value, known: TensorType) -> None:
    value.type = known
    for user in value.users:
        user.stale = True


class Plan:
    def __init__(
        self,
        context: Context,
        count: int,
        hosted: Mapping[Node, str],
        batch: Sequence[Value],
        shards: Mapping[Value, Split],
    ) -> None:
        self.count = count
        self.ways: dict[Node, Way] = {}
        self.hosted: set[Node] = set()
        self._context, self._reasons = context, hosted
        self._wishes: dict[Value, Split] = {**dict.fromkeys(batch, Split(0)), **shards}
        """Readers see these values split, however they are made."""
        self._from_batch = {value.node for value in batch}
        self._after_updates: set[Node] = set()
        self._multiples: set[Dim] = set()
        """Unknown sizes that divide among the replicas in every run that gets to use them."""
        order = context.graph.ordered()
        for node in order:
            context.check_time()
            self._forwards(node)
        for node in reversed(order):
            self._backwards(node)

    def made(self, value: Value) -> Form:
        way = self.ways.get(value.node)  # A loop's back edge comes from a later node.
        return HOST if way is None else way.gives[value.index]

    def seen(self, value: Value) -> Form:
        form = self._wishes.get(value) or self.made(value)
        return WHOLE if form == HOST else form

    def _forwards(self, node: Node) -> None:
        self._refine_types(node)
        if any(value.node in self._from_batch for value in node.inputs):
            self._from_batch.add(node)
        is_update = node.op.effect is Effect.WRITES and any(map(_is_variable, node.op.input_dtypes))
        if is_update or not self._after_updates.isdisjoint(node.controls):
            self._after_updates.add(node)
        way = None if node in self._reasons else self._cheapest(node)
        if way is None and isinstance(node.op, Variable) and node not in self._reasons:
            way = _uniform(node, self._wishes.get(node.outputs[0], WHOLE))
        if way is None:
            has_one_copy = node in self._reasons or isinstance(node.op, Sample)
            if has_one_copy or self.hosted.issuperset(node.predecessors()):
                self.hosted.add(node)
            way = _uniform(node, HOST if node in self.hosted else WHOLE)
        self.ways[node] = way
        self._require_variables_in_place(node, way)
        self._note_gathering(node, way)
        for value in node.outputs:
            if isinstance(form := self.seen(value), Split):
                self._multiples.add(dim_of(value, form.axis))

    def _require_variables_in_place(self, node: Node, way: Way) -> None:
        for value, wanted, dtype in zip(node.inputs, way.takes, node.op.input_dtypes, strict=False):
            if (
                _is_variable(dtype)
                and isinstance(made := self.made(value), Split)
                and made != wanted
            ):
                raise InputError(
                    f"cannot shard {value.node.name!r} on axis {made.axis}: "
                    f"{node.name!r} ({node.op.name}) needs all of that axis"
                )

    def _refine_types(self, node: Node) -> None:
        if node.stale:
            self._context.workspace.inference.refresh(node)
        if node.op.name == "BroadcastGradientArgs":
            self._settle_broadcast(node)
        elif node.inputs and isinstance(self.made(variable := node.inputs[0]), Split):
            # A sharded variable has its shape for good, and so has whatever is assigned to it.
            known = (variable.type.held or variable.type).shape
            if isinstance(node.op, Assignment) and node.inputs[1].type.shape is None:
                node.inputs[1].type = node.inputs[1].type.with_shape(known)

    def _settle_broadcast(self, node: Node) -> None:
        """A size that divides among the replicas is not 1."""
        a, b = (value.type.items for value in node.inputs)
        if a is None or b is None:
            return
        rank = max(len(a), len(b))
        pairs = list(zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True))
        if all(isinstance(dim, int) or self._divides(dim) for pair in pairs for dim in pair):
            is_same = len(a) == len(b) and all((x == 1) == (y == 1) for x, y in pairs)
            for side, value in enumerate(node.outputs):
                ones = tuple(i for i, pair in enumerate(pairs) if pair[side] == 1 and not is_same)
                _retype(value, TensorType(value.dtype, (len(ones),), ones))

    def _cheapest(self, node: Node) -> Way | None:
        """None if the node is to run on whole operands."""
        seen = list(map(self.seen, node.inputs))
        if all(form == WHOLE for form in seen):
            return None
        ways = [self._resolved(way, node, seen) for way in ways_of(node)]
        if node in self._after_updates:  # A loss that waits for them is summed with the gradients.
            ways = [way for way in ways if SUM not in way.takes]
        priced = [(price, way) for way in ways if (price := self._price(node, way)) is not None]
        keeping = [
            (price, way)
            for price, way in priced
            if any(a == b != WHOLE for a, b in zip(seen, way.takes, strict=True))
        ]
        is_only_split = all(form == WHOLE or isinstance(form, Split) for form in seen)
        if not keeping and is_only_split and self._context.target.collectives.all_to_all:
            # An all-to-all moves less than a gather, where it is not made of one.
            keeping = [
                (price, way)
                for price, way in priced
                if all(
                    isinstance(b, Split) for a, b in zip(seen, way.takes, strict=True) if a != WHOLE
                )
            ]
        return min(keeping, key=lambda entry: entry[0])[1] if keeping else None

    def _resolved(self, way: Way, node: Node, seen: list[Form]) -> Way:
        if AS_IT_IS not in way.takes:
            return way
        takes = [old if new == AS_IT_IS else new for old, new in zip(seen, way.takes, strict=True)]
        return way._replace(takes=takes, gives=takes if AS_IT_IS in way.gives else way.gives)

    def _price(self, node: Node, way: Way) -> tuple[float, float] | None:
        """The bytes of activations that the replicas would exchange, then all bytes; or None."""
        activations = total = 0.0
        is_resized = False
        for value, wanted, dtype in zip(node.inputs, way.takes, node.op.input_dtypes, strict=True):
            seen, made = self.seen(value), self.made(value)
            if wanted in (seen, made) or (wanted, made) == (WHOLE, HOST):
                continue
            if _is_variable(dtype) or not self._can_become(value, wanted):
                return None
            is_resized |= isinstance(wanted, Sizes)
            if isinstance(made, Split | Partial):
                total += (moved := self._bytes(value) / (2 if isinstance(wanted, Split) else 1))
                is_activation = value.node in self._from_batch and value.dtype.is_float
                activations += moved if is_activation and isinstance(made, Split) else 0
        for value, form in zip(node.outputs, way.gives, strict=True):
            if isinstance(form, Split | Partial) and not is_splittable(value):
                return None
            if isinstance(form, Split) and not self._divides(size := dim_of(value, form.axis)):
                if is_resized or isinstance(size, int):
                    return None
            elif isinstance(form, Partial):
                total += self._bytes(value)
        return activations, total

    def _can_become(self, value: Value, wanted: Form) -> bool:
        if self.made(value) == RESERVE:
            return False
        if isinstance(wanted, Split):
            return is_splittable(value) and self._divides(dim_of(value, wanted.axis))
        if isinstance(wanted, Sizes):
            return value.type.rank == 1 and isinstance(value.type.size, int)
        return wanted == WHOLE

    def _divides(self, dim: Dim) -> bool:
        if isinstance(dim, int):
            return dim > 0 and dim % self.count == 0
        if dim is None:
            return False
        factors = (Symbolic(1, (symbol,)) for symbol in dim.symbols)
        return dim in self._multiples or not self._multiples.isdisjoint(factors)

    @staticmethod
    def _bytes(value: Value) -> float:
        unknown = sum(not isinstance(dim, int) for dim in value.type.shape or ())
        return nbytes(value.type) * math.pow(_LIKELY_SIZE, min(unknown, 4))

    def _note_gathering(self, node: Node, way: Way) -> None:
        """Report a node that needs the whole batch, and split its results again."""
        for value, wanted in zip(node.inputs, way.takes, strict=True):
            seen = self.seen(value)
            if not isinstance(seen, Split) or wanted not in (WHOLE, HOST):
                continue
            if not any(isinstance(form, Split | Partial) for form in way.gives):
                self._context.skip(node, self._why_whole(node, seen.axis))
            if value.node not in self._from_batch:
                continue
            size = dim_of(value, seen.axis)
            for result, form in zip(node.outputs, way.gives, strict=True):
                has_batch = size is not None and dim_of(result, seen.axis) == size
                if has_batch and form in (WHOLE, HOST, SUM) and result.dtype.is_float:
                    self._wishes.setdefault(result, seen)

    def _why_whole(self, node: Node, axis: int) -> str:
        if reason := self._reasons.get(node):
            return f"it runs whole on the host, as {reason}"
        if rule_of(node) is None:
            return f"{node.op.name} has no sharding rule, so it runs whole on gathered inputs"
        return f"{node.op.name} needs all of axis {axis} here, so it runs whole on gathered inputs"

    def _backwards(self, node: Node) -> None:
        if len(node.outputs) != 1 or node in self._reasons or node.role & Role.KEPT:
            return
        (value,) = node.outputs
        if self.made(value) not in (WHOLE, HOST) or not node.inputs:
            return
        wanted = {
            form
            for user in value.users
            for operand, form in zip(user.inputs, self.ways[user].takes, strict=True)
            if operand is value
        }
        # An initializer's random numbers stay those of one device.
        serves_batch = self._from_batch.issuperset(value.users)
        if len(wanted) != 1 or not isinstance(form := wanted.pop(), Split) or not serves_batch:
            return
        for way in ways_of(node):
            if list(way.gives) == [form] and self._price(node, way) == (0, 0):
                self.ways[node] = way
                self.hosted.discard(node)
                self._from_batch.add(node)
                return
