"""Simulates a schedule within a memory limit, and evicts tensors when there is no room.

It evicts the tensor that is cheapest to restore, for the bytes and the time that this frees. The
cost includes that of evicted neighbours, which spreads the checkpoints along a chain.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from graphwright.analysis.liveness import Buffer
from graphwright.analysis.traversal import closure
from graphwright.ir import Node, Value
from graphwright.ops.families import Contraction
from graphwright.passes.memory import steps
from graphwright.passes.memory.ordering import Schedule
from graphwright.passes.memory.steps import Action, MemoryStep
from graphwright.passes.memory.techniques import Techniques

_LAUNCH_SECONDS = 1e-6
_MOST_NODES = 128
"""Caps the recipe that recomputes a tensor, and the neighbours that count towards its cost."""
_MUCH_SMALLER = 4


class Problem:
    """What a simulation needs besides the limit. Without a host's bandwidth, nothing is swapped."""

    def __init__(self, schedule: Schedule, techniques: Techniques, bandwidth: float | None) -> None:
        self.schedule, self.techniques, self.large = schedule, techniques, schedule.large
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
        on_gpu = (b for b in self.values if techniques.is_on_gpu(b.value.node))
        swappable = (buffer for buffer in on_gpu if steps.may_swap(buffer.value))
        self.swap_time = {b: 2 * b.size / bandwidth for b in swappable} if bandwidth else {}

    def _is_repeatable(self, node: Node) -> bool:
        is_cheap = node.op.has_kernel and not isinstance(node.op, Contraction)
        is_allowed = self.techniques.recomputes and (self.techniques.has_limit or is_cheap)
        return (is_allowed or node.op.is_view) and steps.may_recompute(node)

    def operands(self, node: Node) -> list[Buffer]:
        """List the large buffers that a node reads."""
        return list(dict.fromkeys(self.large[v] for v in node.inputs if v in self.large))

    def may_recompute_for(self, position: int) -> bool:
        """Whether the node at this position may read a recomputed tensor.

        Only the backward pass may, unless there is a limit and no scope was named.
        """
        techniques = self.techniques
        is_anywhere = techniques.has_limit and not techniques.scope
        return is_anywhere or techniques.is_backward(self.schedule.order[position])


class _Eviction(NamedTuple):
    """How an evicted buffer will be restored."""

    seconds: float
    checkpoints: list[Buffer] | None
    """What it is recomputed from. None if it is swapped."""


class Simulation:
    """One simulated run, within a limit and a budget of extra time."""

    def __init__(self, problem: Problem, limit: int, spare_seconds: float) -> None:
        self._problem, self._limit, self._spare = problem, limit, spare_seconds
        self.steps: list[MemoryStep] = []
        self.peak = self._used = self._now = 0
        self._present: set[Buffer] = set()
        self._ready: set[Value] = set()
        self._on_host: set[Buffer] = set()
        self._evictions: dict[Buffer, _Eviction] = {}
        self._dependents: dict[Buffer, dict[Buffer, None]] = defaultdict(dict)
        self._too_deep: set[Node] = set()
        """Their recipes were too long, so one that includes them need not be followed again."""
        self._pins = Counter[Buffer]()
        """How many of the steps at this position have yet to read each buffer."""
        self._queue: list[tuple[float, int, Buffer]] = []
        self._tickets: dict[Buffer, int] = {}
        self._counter = itertools.count()

    def succeeds(self) -> bool:
        """Run it, filling `steps` and `peak`, and say whether it kept to both."""
        for self._now, node in enumerate(self._problem.schedule.order):  # noqa: B020
            sequence = [*self._restore(node), MemoryStep(Action.RUN, node)]
            for step in sequence:
                self._pins.update(self._read_by(step))
            if not all(map(self._take, sequence)) or self._spare < 0:
                return False
        return True

    def _read_by(self, step: MemoryStep) -> list[Buffer]:
        return [] if step.action is Action.SWAP_IN else self._problem.operands(step.node)

    def _restore(self, node: Node) -> list[MemoryStep]:
        """List the steps that restore what this node reads."""
        large, found = self._problem.large, dict[Node | Value, MemoryStep]()
        pending = list(node.inputs)
        for value in pending:
            if value in self._ready or value not in large or value.node in found:
                continue
            if self._problem.positions[value.node] >= self._now:
                continue  # It comes round a loop.
            if value is large[value].value and large[value] in self._on_host:
                found[value] = MemoryStep(Action.SWAP_IN, value.node, [value])
            else:
                outputs = [output for output in value.node.outputs if output in large]
                found[value.node] = MemoryStep(Action.RECOMPUTE, value.node, outputs)
                pending += value.node.inputs
        return sorted(found.values(), key=lambda step: self._problem.positions[step.node])

    def _take(self, step: MemoryStep) -> bool:
        problem, node, read = self._problem, step.node, self._read_by(step)
        outputs = step.values or [value for value in node.outputs if value in problem.large]
        made = [problem.large[value] for value in outputs if problem.large[value].value is value]
        needed = sum(buffer.size for buffer in made)
        if step.action is not Action.SWAP_IN:
            if node.op.may_overwrite_operand and any(self._is_last_use(b, needed) for b in read):
                needed = 0
            needed = max(needed, problem.schedule.estimate.scratch.get(node, 0))
        while self._used + needed > self._limit:
            if not self._evict_one():
                return False
        self.peak = max(self.peak, self._used + needed)
        self.steps.append(step)
        if step.action is Action.RECOMPUTE:
            self._spare -= problem.time[node]
        self._ready.update(outputs)
        self._used += sum(buffer.size for buffer in made if buffer not in self._present)
        self._present.update(made)
        self._pins.subtract(read)
        checkpoints = [checkpoint for buffer in made for checkpoint in self._end_eviction(buffer)]
        self._review([*read, *made, *checkpoints])
        return True

    def _is_last_use(self, buffer: Buffer, size: int) -> bool:
        return buffer.size == size and self._pins[buffer] == 1 and not self._is_wanted(buffer)

    def _is_wanted(self, buffer: Buffer) -> bool:
        return buffer.last > self._now or bool(self._dependents[buffer])

    def _end_eviction(self, buffer: Buffer) -> list[Buffer]:
        checkpoints = self._evicted_checkpoints(buffer)
        self._evictions.pop(buffer, None)
        for checkpoint in checkpoints:
            del self._dependents[checkpoint][buffer]
        return checkpoints

    def _review(self, buffers: list[Buffer]) -> None:
        """Free the buffers that nothing needs any more, and queue the others for eviction."""
        for buffer in buffers:
            if self._pins[buffer]:
                continue
            if not self._is_wanted(buffer):
                self._free(buffer)
                buffers += self._end_eviction(buffer)
            elif buffer in self._present and buffer not in self._problem.lasting:
                self._enqueue(buffer, 0)

    def _free(self, buffer: Buffer) -> None:
        if buffer in self._present:
            self._present.remove(buffer)
            self._ready.difference_update(self._problem.values[buffer])
            self._used -= buffer.size

    def _enqueue(self, buffer: Buffer, score: float) -> None:
        ticket = self._tickets[buffer] = next(self._counter)
        heapq.heappush(self._queue, (score, ticket, buffer))

    def _evict_one(self) -> bool:
        """Evict the best buffer. Scores only rise, so one that stays lowest when renewed wins."""
        while self._queue:
            _, ticket, buffer = heapq.heappop(self._queue)
            if ticket != self._tickets[buffer] or buffer not in self._present or self._pins[buffer]:
                continue
            score, eviction = self._best_eviction(buffer)
            if eviction is None:
                continue
            if self._queue and score > self._queue[0][0]:
                self._enqueue(buffer, score)
                continue
            if eviction.checkpoints is None:
                self._spare -= eviction.seconds
                if buffer not in self._on_host:
                    value = buffer.value
                    self.steps.append(MemoryStep(Action.SWAP_OUT, value.node, [value]))
                    self._on_host.add(buffer)
            for checkpoint in eviction.checkpoints or ():
                self._dependents[checkpoint][buffer] = None
            self._evictions[buffer] = eviction
            self._free(buffer)
            return True
        return False

    def _best_eviction(self, buffer: Buffer) -> tuple[float, _Eviction | None]:
        problem = self._problem
        later = closure([buffer], self._dependents.__getitem__, _MOST_NODES)
        due = min(map(self._next_use, later))
        views = (value.node for value in problem.values[buffer][1:])
        if due == len(problem.positions) or not problem.repeatable.issuperset(views):
            return math.inf, None
        options: list[tuple[float, _Eviction | None]] = [(math.inf, None)]
        if buffer in problem.swap_time:
            seconds = problem.swap_time[buffer] / (2 if buffer in self._on_host else 1)
            options.append((seconds / buffer.size, _Eviction(seconds, None)))
        if buffer not in self._on_host and problem.may_recompute_for(due):
            options += self._recomputation(buffer, due, later[1:])
        cost, eviction = min(options, key=lambda option: option[0])
        return cost / (due - self._now + 1), eviction

    def _next_use(self, buffer: Buffer) -> int:
        uses = self._problem.uses[buffer]
        index = bisect.bisect_left(uses, self._now + (not self._pins[buffer]))
        return uses[index] if index < len(uses) else len(self._problem.positions)

    def _recomputation(
        self, buffer: Buffer, due: int, later: list[Buffer]
    ) -> list[tuple[float, _Eviction]]:
        """Give the cost for each byte freed and the eviction, or nothing if there is no recipe."""
        problem, freed = self._problem, buffer.size
        recipe, checkpoints = [buffer.value.node], dict[Buffer, None]()
        included = set(recipe)
        for node in recipe:
            if node not in problem.repeatable:
                return []
            if len(recipe) > _MOST_NODES or (node in self._too_deep and node is not recipe[0]):
                self._too_deep.add(recipe[0])
                return []
            for value in node.inputs:
                source = problem.large.get(value)
                if source is None or source in checkpoints or value.node in included:
                    continue
                is_kept = source.last >= due or self._dependents[source] or source in self._on_host
                is_small = source.size * _MUCH_SMALLER <= buffer.size
                is_better_kept = is_small or value.node not in problem.repeatable
                if is_kept or source in self._evictions:
                    checkpoints[source] = None
                elif is_better_kept and value in self._ready:
                    checkpoints[source] = None
                    freed -= source.size
                else:
                    recipe.append(value.node)
                    included.add(value.node)
        if freed <= 0:
            return []
        eviction = _Eviction(sum(map(problem.time.__getitem__, recipe)), list(checkpoints))
        neighbours = (*closure(checkpoints, self._evicted_checkpoints, _MOST_NODES), *later)
        burden = sum(self._evictions[b].seconds for b in neighbours if b in self._evictions)
        return [((eviction.seconds + burden) / freed, eviction)]

    def _evicted_checkpoints(self, buffer: Buffer) -> list[Buffer]:
        eviction = self._evictions.get(buffer)
        return (eviction and eviction.checkpoints) or []
