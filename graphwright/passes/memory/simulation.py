"""Runs a schedule on paper within a memory limit, and lets tensors go when there is no room.

The one to go is that which is cheapest to bring back for the bytes and the time that it frees. Its
cost includes that of the absent tensors next to it, which spreads the checkpoints along a chain.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from graphwright.analysis.liveness import Buffer
from graphwright.ir import Node, Value
from graphwright.ops.families import Contraction
from graphwright.passes.memory import steps
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.steps import Action, Step
from graphwright.passes.memory.techniques import Means

_LAUNCH_SECONDS = 1e-6
_MOST_NODES = 128
"""Of one tensor's recipe, and of the neighbours that count towards its cost."""
_MUCH_SMALLER = 4


class Terms:
    """What does not depend on the limit."""

    def __init__(self, schedule: Schedule, means: Means, host_bandwidth: float | None) -> None:
        self.schedule, self.means, self.large = schedule, means, schedule.large
        order, work = schedule.order, schedule.estimate.work
        self.positions = {node: position for position, node in enumerate(order)}
        self.time = {node: work[node].seconds + _LAUNCH_SECONDS for node in order}
        self.seconds = sum(self.time.values())
        self.uses: dict[Buffer, list[int]] = defaultdict(list)
        for position, node in enumerate(order):
            for buffer in self.operands(node):
                self.uses[buffer].append(position)
        self.repeatable = {node for node in order if self._is_repeatable(node)}
        self.values: dict[Buffer, list[Value]] = defaultdict(list)
        for value, buffer in self.large.items():
            self.values[buffer].append(value)
        self.lasting = {buffer for buffer in self.values if buffer.last == len(order)}
        self.swap_time = {
            buffer: 2 * buffer.size / host_bandwidth
            for buffer in self.values
            if host_bandwidth
            and means.is_on_gpu(buffer.value.node)
            and steps.may_swap(buffer.value)
        }

    def _is_repeatable(self, node: Node) -> bool:
        is_cheap = node.op.has_kernel and not isinstance(node.op, Contraction)
        is_allowed = self.means.recomputes and (self.means.has_limit or is_cheap)
        return (is_allowed or node.op.is_view) and steps.may_recompute(node)

    def operands(self, node: Node) -> list[Buffer]:
        return list(dict.fromkeys(self.large[v] for v in node.inputs if v in self.large))

    def may_recompute_for(self, position: int) -> bool:
        """Only the backward pass reads copies, unless there is a limit and no scope was named."""
        means = self.means
        is_anywhere = means.has_limit and not means.scope
        return is_anywhere or means.is_backward(self.schedule.order[position])


class _Promise(NamedTuple):
    """How an absent buffer will come back."""

    seconds: float
    anchors: list[Buffer] | None
    """What it is recomputed from. None if it is swapped."""


class Simulation:
    def __init__(self, terms: Terms, limit: int, spare_seconds: float) -> None:
        self._terms, self._limit, self._spare = terms, limit, spare_seconds
        self.steps: list[Step] = []
        self.peak = self._used = self._now = 0
        self._present: set[Buffer] = set()
        self._ready: set[Value] = set()
        self._on_host: set[Buffer] = set()
        self._promises: dict[Buffer, _Promise] = {}
        self._dependents: dict[Buffer, dict[Buffer, None]] = defaultdict(dict)
        self._too_deep: set[Node] = set()
        """Their recipes were too long, so one that includes them need not be followed again."""
        self._pins = Counter[Buffer]()
        """How many of the steps at this position have yet to read each buffer."""
        self._queue: list[tuple[float, int, Buffer]] = []
        self._tickets: dict[Buffer, int] = {}
        self._counter = itertools.count()

    def succeeds(self) -> bool:
        for self._now, node in enumerate(self._terms.schedule.order):  # noqa: B020
            sequence = [*self._recall(node), Step(Action.RUN, node)]
            for step in sequence:
                self._pins.update(self._read_by(step))
            if not all(map(self._take, sequence)) or self._spare < 0:
                return False
        return True

    def _read_by(self, step: Step) -> list[Buffer]:
        return [] if step.action is Action.SWAP_IN else self._terms.operands(step.node)

    def _recall(self, node: Node) -> list[Step]:
        """The steps that bring back what this node reads."""
        large, found = self._terms.large, dict[Node | Value, Step]()
        pending = list(node.inputs)
        for value in pending:
            if value in self._ready or value not in large or value.node in found:
                continue
            if self._terms.positions[value.node] >= self._now:
                continue  # It comes round a loop.
            if value is large[value].value and large[value] in self._on_host:
                found[value] = Step(Action.SWAP_IN, value.node, [value])
            else:
                outputs = [output for output in value.node.outputs if output in large]
                found[value.node] = Step(Action.RECOMPUTE, value.node, outputs)
                pending += value.node.inputs
        return sorted(found.values(), key=lambda step: self._terms.positions[step.node])

    def _take(self, step: Step) -> bool:
        terms, node, read = self._terms, step.node, self._read_by(step)
        outputs = step.values or [value for value in node.outputs if value in terms.large]
        made = [terms.large[value] for value in outputs if terms.large[value].value is value]
        needed = sum(buffer.size for buffer in made)
        if step.action is not Action.SWAP_IN:
            if node.op.may_overwrite_operand and any(self._is_spent(b, needed) for b in read):
                needed = 0
            needed = max(needed, terms.schedule.estimate.scratch.get(node, 0))
        while self._used + needed > self._limit:
            if not self._let_one_go():
                return False
        self.peak = max(self.peak, self._used + needed)
        self.steps.append(step)
        if step.action is Action.RECOMPUTE:
            self._spare -= terms.time[node]
        self._ready.update(outputs)
        self._used += sum(buffer.size for buffer in made if buffer not in self._present)
        self._present.update(made)
        self._pins.subtract(read)
        anchors = [anchor for buffer in made for anchor in self._end_promise(buffer)]
        self._review([*read, *made, *anchors])
        return True

    def _is_spent(self, buffer: Buffer, size: int) -> bool:
        return buffer.size == size and self._pins[buffer] == 1 and not self._is_wanted(buffer)

    def _is_wanted(self, buffer: Buffer) -> bool:
        return buffer.last > self._now or bool(self._dependents[buffer])

    def _end_promise(self, buffer: Buffer) -> list[Buffer]:
        promise = self._promises.pop(buffer, None)
        anchors = (promise and promise.anchors) or []
        for anchor in anchors:
            del self._dependents[anchor][buffer]
        return anchors

    def _review(self, buffers: list[Buffer]) -> None:
        """Frees those that nothing wants any more. The others may have become cheap to let go."""
        for buffer in buffers:
            if self._pins[buffer]:
                continue
            if not self._is_wanted(buffer):
                self._free(buffer)
                buffers += self._end_promise(buffer)
            elif buffer in self._present and buffer not in self._terms.lasting:
                self._enqueue(buffer, 0)

    def _free(self, buffer: Buffer) -> None:
        if buffer in self._present:
            self._present.remove(buffer)
            self._ready.difference_update(self._terms.values[buffer])
            self._used -= buffer.size

    def _enqueue(self, buffer: Buffer, score: float) -> None:
        ticket = self._tickets[buffer] = next(self._counter)
        heapq.heappush(self._queue, (score, ticket, buffer))

    def _let_one_go(self) -> bool:
        """Scores only rise between reviews, so one that is still the lowest when renewed wins."""
        while self._queue:
            _, ticket, buffer = heapq.heappop(self._queue)
            if ticket != self._tickets[buffer] or buffer not in self._present or self._pins[buffer]:
                continue
            score, promise = self._best_promise(buffer)
            if promise is None:
                continue
            if self._queue and score > self._queue[0][0]:
                self._enqueue(buffer, score)
                continue
            if promise.anchors is None:
                self._spare -= promise.seconds
                if buffer not in self._on_host:
                    self.steps.append(Step(Action.SWAP_OUT, buffer.value.node, [buffer.value]))
                    self._on_host.add(buffer)
            for anchor in promise.anchors or ():
                self._dependents[anchor][buffer] = None
            self._promises[buffer] = promise
            self._free(buffer)
            return True
        return False

    def _best_promise(self, buffer: Buffer) -> tuple[float, _Promise | None]:
        terms = self._terms
        later = _closure([buffer], self._dependents.__getitem__)
        due = min(map(self._next_use, later))
        views = (value.node for value in terms.values[buffer][1:])
        if due == len(terms.positions) or not terms.repeatable.issuperset(views):
            return math.inf, None
        options: list[tuple[float, _Promise | None]] = [(math.inf, None)]
        if buffer in terms.swap_time:
            seconds = terms.swap_time[buffer] / (2 if buffer in self._on_host else 1)
            options.append((seconds / buffer.size, _Promise(seconds, None)))
        if buffer not in self._on_host and terms.may_recompute_for(due):
            options += self._recomputation(buffer, due, later[1:])
        cost, promise = min(options, key=lambda option: option[0])
        return cost / (due - self._now + 1), promise

    def _next_use(self, buffer: Buffer) -> int:
        uses = self._terms.uses[buffer]
        index = bisect.bisect_left(uses, self._now + (not self._pins[buffer]))
        return uses[index] if index < len(uses) else len(self._terms.positions)

    def _recomputation(
        self, buffer: Buffer, due: int, later: list[Buffer]
    ) -> list[tuple[float, _Promise]]:
        """The cost for each byte freed, and the promise; nothing if it cannot be recomputed."""
        terms, freed = self._terms, buffer.size
        recipe, anchors = [buffer.value.node], dict[Buffer, None]()
        included = set(recipe)
        for node in recipe:
            if node not in terms.repeatable:
                return []
            if len(recipe) > _MOST_NODES or (node in self._too_deep and node is not recipe[0]):
                self._too_deep.add(recipe[0])
                return []
            for value in node.inputs:
                source = terms.large.get(value)
                if source is None or source in anchors or value.node in included:
                    continue
                is_kept = source.last >= due or self._dependents[source] or source in self._on_host
                is_better_kept = (
                    value.node not in terms.repeatable or source.size * _MUCH_SMALLER <= buffer.size
                )
                if is_kept or source in self._promises:
                    anchors[source] = None
                elif is_better_kept and value in self._ready:
                    anchors[source] = None
                    freed -= source.size
                else:
                    recipe.append(value.node)
                    included.add(value.node)
        if freed <= 0:
            return []
        promise = _Promise(sum(map(terms.time.__getitem__, recipe)), list(anchors))
        neighbours = (*_closure(anchors, self._absent_anchors), *later)
        burden = sum(self._promises[b].seconds for b in neighbours if b in self._promises)
        return [((promise.seconds + burden) / freed, promise)]

    def _absent_anchors(self, buffer: Buffer) -> list[Buffer]:
        promise = self._promises.get(buffer)
        return (promise and promise.anchors) or []


def _closure(
    start: Iterable[Buffer], following: Callable[[Buffer], Iterable[Buffer]]
) -> list[Buffer]:
    found = list(start)
    seen = set(found)
    for buffer in found:
        if len(found) > _MOST_NODES:
            break
        fresh = [other for other in following(buffer) if other not in seen]
        seen.update(fresh)
        found += fresh
    return found
