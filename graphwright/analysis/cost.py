"""Estimates what one run of a graph costs on a device: arithmetic, memory traffic, time and space.

Unlike inference, this believes every declared shape, and says what it had to assume.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphwright.analysis import guesses, trip_counts
from graphwright.analysis.inference import Inference
from graphwright.analysis.liveness import Liveness
from graphwright.analysis.traversal import closure
from graphwright.ir import Effect, Graph, Module, Node, Op, TensorType, Value, shapes
from graphwright.ir.shapes import UNKNOWN_TYPE
from graphwright.ir.sizes import MOST, Types, elements, is_sized, nbytes
from graphwright.ops.control_flow import Enter, Functional, While
from graphwright.ops.numeric import HALF
from graphwright.ops.sources import Const, Placeholder, Swap
from graphwright.ops.state import Assignment, Variable
from graphwright.protos.hardware_pb2 import Hardware
from graphwright.support import limits

_BODY_VISITS_PER_NODE = 10


class Work(NamedTuple):
    """The arithmetic, memory traffic and time of some nodes."""

    flops: int = 0
    bytes_moved: int = 0
    seconds: float = 0.0

    def repeated(self, count: int) -> Work:
        """Multiply it by a number of iterations."""
        count = min(count, MOST)
        return Work(*(min(amount * count, MOST) for amount in self))  # type: ignore[arg-type]

    @staticmethod
    def total(parts: Iterable[Work]) -> Work:
        """Add up the work of several nodes."""
        return Work(*(min(sum(amounts), MOST) for amounts in zip(*parts, strict=True)))


@dataclass(eq=False)
class Estimate:
    """The cost of the nodes that the results need. A call, If or While includes its functions."""

    types: dict[Value, TensorType] = field(default_factory=dict)
    sizes: dict[Value, int] = field(default_factory=dict)
    """In bytes."""
    work: dict[Node, Work] = field(default_factory=dict)
    """Summed over the iterations of loops. Each node comes after its inputs."""
    scratch: dict[Node, int] = field(default_factory=dict)
    """The peak inside each node's functions."""
    bodies: dict[Node, tuple[Sequence[Estimate], int]] = field(default_factory=dict)
    """The estimates of each node's functions, and how often they run."""
    weights: dict[Node, TensorType] = field(default_factory=dict)
    """Variables, and constants that are not just a scalar or a shape; in functions too."""
    guessed_inputs: dict[Node, None] = field(default_factory=dict)
    """Inputs with an unknown size, which counts as 1."""
    unsized: dict[Node, None] = field(default_factory=dict)
    """Other nodes whose results have one."""
    uncounted_loops: dict[Node, None] = field(default_factory=dict)
    """Loops with an unknown number of iterations, which counts as 1."""
    results: list[Node] = field(default_factory=list)
    total: Work = field(default_factory=Work)
    liveness: Liveness = field(init=False)

    @property
    def peak_bytes(self) -> int:
        """The most memory that inputs and intermediate results take, without the weights."""
        return self.liveness.peak

    @property
    def parameters(self) -> int:
        """The number of elements in the weights."""
        return sum(map(elements, self.weights.values()))

    @property
    def parameter_bytes(self) -> int:
        """The size of the weights."""
        return sum(map(nbytes, self.weights.values()))


class Usage(NamedTuple):
    """How a main graph is run, by the names of its nodes."""

    results: list[str]
    inputs: dict[str, list[TensorType]]


class _Applied(NamedTuple):
    """An op on operands of some types."""

    types: Types
    sizes: list[int]
    work: Work
    is_sized: bool
    bodies: Sequence[Estimate] = ()
    is_counted: bool = True
    repeats: int = 1


class CostModel:
    """Estimates graphs for one device. It caches functions, so it must not outlive edits to one."""

    def __init__(self, module: Module, device: Hardware) -> None:
        self.module = module
        self.device = device
        self.arguments: dict[str, Types] = {}
        """What each function was last called with."""
        self._inference = Inference(module)
        self._applied: dict[tuple[Any, ...], _Applied] = {}
        self._latest: dict[str, Estimate] = {}
        self._active: set[str] = set()
        self._budget = _BODY_VISITS_PER_NODE * sum(len(g.nodes) for g in module.graphs())

    def estimate(
        self,
        graph: Graph,
        results: Sequence[Node] | None = None,
        inputs: Mapping[Node, Types] | None = None,
    ) -> Estimate:
        """Estimate what `results` need: by default, the nodes that nothing uses.

        `inputs` are fed with these types. Other placeholders have the shapes that they declare.
        """
        order, inputs = graph.ordered(), inputs or {}
        if results is None:
            results = [n for n in order if not n.control_successors and not n.has_readers]
        else:
            needed = set(closure(results, lambda n: () if n in inputs else n.predecessors()))
            order = [node for node in order if node in needed]
        found = Estimate()
        for node in order:
            self._visit(node, inputs.get(node), found)
        started = _as_soon_as_ready(found.work)
        found.liveness = Liveness(started, found.sizes, results, found.scratch)
        if any(isinstance(node.op, Enter) for node in order):
            _repeat_frames(order, found)
        found.results = list(results)
        found.total = Work.total(found.work.values())
        return found

    def estimate_main(self, usage: Usage) -> Estimate:
        """Estimate the main graph for these fetches and feeds."""
        nodes = self.module.main.nodes
        results = [nodes[name] for name in usage.results if name in nodes]
        inputs = {nodes[name]: types for name, types in usage.inputs.items() if name in nodes}
        return self.estimate(self.module.main, results, inputs)

    def _visit(self, node: Node, fed: Types | None, found: Estimate) -> None:
        op, types = node.op, found.types
        if fed is not None or op.effect is Effect.SOURCE or op.signature is None:
            given = list(fed or guesses.declared_types(node))
            given += [TensorType(value.dtype) for value in node.outputs[len(given) :]]
            is_input = fed is not None or isinstance(op, Placeholder)
            if is_input and not all(map(is_sized, given)):
                found.guessed_inputs[node] = None
                given = list(map(guesses.with_sizes, given))
            applied = _result(given, Work())
            if isinstance(op, Variable):
                found.weights[node] = TensorType(op.dtype, op.shape.dims)
        else:
            key: tuple[Any, ...] = (op, *[types.get(v, UNKNOWN_TYPE) for v in node.inputs])
            applied = self._applied.get(key) or self._applied.setdefault(key, self._apply(*key))
            if isinstance(op, Const) and _is_weight(node, applied.types[0]):
                found.weights[node] = applied.types[0]
        for value, known, size in zip(node.outputs, applied.types, applied.sizes):  # noqa: B905
            types[value], found.sizes[value] = known, size
        found.work[node] = applied.work
        if not applied.is_sized and node not in found.guessed_inputs:
            read = (value for value in node.outputs if value.users)
            found.unsized.update((node, None) for v in read if not is_sized(types[v]))
        if not applied.is_counted:
            found.uncounted_loops[node] = None
        for body in applied.bodies:
            found.bodies[node] = applied.bodies, applied.repeats
            found.scratch[node] = max(found.scratch.get(node, 0), body.peak_bytes)
            found.weights |= body.weights
            found.unsized |= body.unsized
            found.uncounted_loops |= body.uncounted_loops

    def _apply(self, op: Op, *inputs: TensorType) -> _Applied:
        if isinstance(op, Functional):
            unknown = [TensorType(dtype) for dtype in op.output_dtypes]
            return self._through(op, inputs) or _result(unknown, Work())
        outputs = op.likely_types(*inputs) or self._inference.output_types(op, inputs)
        outputs = guesses.with_items(op, inputs, outputs)
        flops, moved = op.flops(inputs, outputs), op.bytes_moved(inputs, outputs)
        flops, moved, device = min(flops, MOST), min(moved, MOST), self.device
        rate = device.half_flops if op.attr("T") in HALF else device.flops
        if isinstance(op, Swap):
            return _result(outputs, Work(0, moved, moved / 2 / device.host_bandwidth))
        return _result(outputs, Work(flops, moved, max(flops / rate, moved / device.bandwidth)))

    def _through(self, op: Functional, inputs: Types) -> _Applied | None:
        if isinstance(op, While):
            return self._loop(op, inputs)
        names = [callee.name for callee in op.callees]
        inputs = op.argument_types(self._inference, inputs)
        bodies = {name: body for name in names if (body := self._body(name, inputs))}
        if not bodies:
            return None
        slowest = max(bodies, key=lambda name: bodies[name].total.seconds)
        outputs = self._returned(slowest, bodies[slowest])
        if len(outputs) != len(op.output_dtypes):
            return None
        return _result(outputs, bodies[slowest].total)._replace(bodies=list(bodies.values()))

    def _loop(self, op: While, inputs: Types) -> _Applied | None:
        """Estimate a While as if every iteration cost what the first does."""
        test, body = self._body(op.cond.name, inputs), self._body(op.body.name, inputs)
        if test is None or body is None:
            return None
        returned = self._returned(op.body.name, body)
        if len(returned) != len(inputs):
            return None
        cond = self.module.functions[op.cond.name]
        following = dict(zip(cond.arguments, returned, strict=True))
        predicates = (node.inputs[0] for node in cond.results)
        count = next((trip_counts.trip_count(p, test.types, following.get) for p in predicates), 1)
        repeats = 1 if count is None else count
        work = Work.total((test.total, body.total)).repeated(repeats)
        final = (a if b.shape is None else b for a, b in zip(inputs, returned, strict=True))
        applied = _result([known._replace(items=None) for known in final], work)
        return applied._replace(bodies=(test, body), is_counted=count is not None, repeats=repeats)

    def _returned(self, name: str, body: Estimate) -> Types:
        return [body.types[node.inputs[0]] for node in self.module.functions[name].results]

    def _body(self, name: str, arguments: Types) -> Estimate | None:
        function = self.module.functions.get(name)
        if function is None or function.body is None or len(function.arguments) != len(arguments):
            return None
        if name in self._active or len(self._active) >= limits.MAX_CALL_DEPTH:
            return None
        # Calls that each pass other types on could take exponential time.
        if name not in self._latest or (self._budget > 0 and self.arguments[name] != arguments):
            self._budget -= len(function.body.nodes)
            self._active.add(name)
            inputs = {n: [known] for n, known in zip(function.arguments, arguments, strict=True)}
            results = [*function.results, *function.control_results]
            self._latest[name] = self.estimate(function.body, results, inputs)
            self.arguments[name] = arguments
            self._active.remove(name)
        return self._latest[name]


def _result(types: Types, work: Work) -> _Applied:
    return _Applied(types, list(map(nbytes, types)), work, all(map(is_sized, types)))


def _is_weight(constant: Node, known: TensorType) -> bool:
    """Whether a constant is a weight. A variable's initial value is not: it would count twice."""
    is_large = elements(known) > (1 if known.dtype.is_float else shapes.MAX_ITEMS)
    return is_large and not all(isinstance(n.op, Assignment) for n in constant.readers())


def _as_soon_as_ready(work: Mapping[Node, Work]) -> list[Node]:
    """Order the nodes as TensorFlow starts them: each when its inputs are there."""
    starts: dict[Node, float] = {}
    ends: dict[Node, float] = {}
    for node, own in work.items():
        start = max([ends.get(source, 0.0) for source in node.predecessors()], default=0.0)
        starts[node], ends[node] = start, start + own.seconds
    return sorted(starts, key=starts.__getitem__)


def _repeat_frames(order: list[Node], found: Estimate) -> None:
    for node, counts in trip_counts.frame_counts(order, found.types).items():
        found.work[node] = found.work[node].repeated(math.prod(c for c in counts if c is not None))
        if node.op.name == "LoopCond" and counts[-1] is None:
            found.uncounted_loops[node] = None
