"""Runs graphs in stock TensorFlow, which makes it the independent judge."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphwright.errors import InputError, PeerError, RunError
from graphwright.executors import tensorflow_cluster, tensorflow_graph
from graphwright.executors.dependence import Dependence
from graphwright.executors.interface import (
    CancelledError,
    Device,
    Executor,
    MemoryStats,
    MissingOpsError,
    Session,
    Setup,
    host_array,
    logical_cpus,
)
from graphwright.executors.placement import Placement, with_enough_cpus
from graphwright.executors.program import Program
from graphwright.formats.linking import split_port
from graphwright.ir import Array
from graphwright.ops.sources import Const
from graphwright.ops.state import Variable

v1 = tf.compat.v1

_POLL_SECONDS = 0.01
_OURS = "graphwright"


class TensorFlowExecutor(Executor):
    name = "tensorflow"

    def devices(self, setup: Setup) -> list[Device]:
        if setup.hosts is not None:
            if setup.hosts.cluster is None:
                raise InputError("the tensorflow executor takes a cluster spec, not a coordinator")
            return tensorflow_cluster.devices(setup.hosts.cluster, setup.hosts.timeout)
        gpus = map(
            tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU")
        )
        found = (Device("gpu", n, gpu.get("device_name", "")) for n, gpu in enumerate(gpus))
        return [*logical_cpus(setup.cpu_devices), *found]

    def missing_ops(
        self, program: Program, feeds: Iterable[str], fetches: Iterable[str]
    ) -> set[str]:
        module = program.module
        nodes = Dependence(module, feeds).running(fetches)
        nodes += Dependence(module, program.assets).running(program.initializers)
        return {node.op.written_name for node in nodes if tensorflow_graph.is_lacking(module, node)}

    def open(self, program: Program, setup: Setup) -> Session:
        if missing := self.missing_ops(program, (), ()):
            raise MissingOpsError(self.name, missing)
        setup = with_enough_cpus(setup, program)
        return _Session(program, setup, Placement(setup, self.devices(setup)))


EXECUTOR = TensorFlowExecutor()


class _Session(Session):
    def __init__(self, program: Program, setup: Setup, placement: Placement) -> None:
        self._program, self._setup, self._placement = program, setup, placement
        self._targets: dict[tuple[Any, ...], list[Any]] = {}
        self._tripwires: dict[tuple[Any, ...], _Tripwire] = {}
        self._peak_bytes = 0
        nodes = program.module.main.nodes.values()
        self._variables = [n for n in nodes if isinstance(n.op, Variable) and n.op.dtype.numpy]
        self._graph = tf.Graph()
        config, hosts = tensorflow_graph.session_config(setup), setup.hosts
        with _explained("TensorFlow cannot load the graph: "), self._graph.as_default():
            tf.import_graph_def(tensorflow_graph.loadable(program, setup, placement), name="")
            self._session = (
                tensorflow_cluster.WatchedSession(hosts, config)
                if hosts
                else v1.Session(config=config)
            )
        try:
            self._restore()
            for name in program.initializers:
                self.run(program.assets, ["^" + split_port(name.removeprefix("^"))[0]])
        except BaseException:
            self.close()
            raise

    def _restore(self) -> None:
        saved, feeds, assignments = self._program.saved, {}, []
        with _explained(), self._extending():
            for node in self._variables:
                if node.name not in saved:
                    continue
                variable = self._tensor(node.name)
                value = v1.placeholder(node.op.attr("dtype").code)
                feeds[value] = saved[node.name]
                if node.op.name == "VarHandleOp":
                    assignments.append(tf.raw_ops.AssignVariableOp(resource=variable, value=value))
                else:
                    assignments.append(v1.assign(variable, value, validate_shape=False).op)
            if assignments:
                self._session.run(assignments, feeds)

    @contextlib.contextmanager
    def _extending(self) -> Iterator[None]:
        with self._graph.as_default(), self._graph.name_scope(_OURS):
            yield

    def _tensor(self, name: str) -> Any:
        return self._graph.get_tensor_by_name("{}:{}".format(*split_port(name)))

    def run(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[str],
        cancelled: threading.Event | None = None,
    ) -> list[Any]:
        request = tuple(feeds), tuple(fetches)
        is_first = request not in self._targets
        with _explained():
            targets = self._resolve(*request) if is_first else self._targets[request]
            given = {self._tensor(name): host_array(value) for name, value in feeds.items()}
            options = self._options(is_first, cancelled is not None)
            trace = v1.RunMetadata() if is_first else None
            run = functools.partial(
                self._session.run, feed_dict=given, options=options, run_metadata=trace
            )
            if cancelled is None:
                results = run(targets)
            else:
                with self._tripwire(request, targets).armed(self._session, cancelled) as wire:
                    results = run([targets, wire])[0]
        self._targets[request] = targets
        if is_first:
            self._read_trace(trace)
        return [None if result is None else _as_array(result) for result in results]

    def _resolve(self, feeds: Sequence[str], fetches: Sequence[str]) -> list[Any]:
        if missing := EXECUTOR.missing_ops(self._program, feeds, fetches):
            raise MissingOpsError(EXECUTOR.name, missing)
        dependence = Dependence(self._program.module, feeds)
        for node in dependence.running(fetches):
            tensorflow_graph.require_ending(node, self._placement.check(node), self._placement)
        dependence.require_no_deadlock(fetches)
        targets = []
        for name in fetches:
            operation = self._graph.get_operation_by_name(split_port(name.removeprefix("^"))[0])
            has_value = operation.outputs and not name.startswith("^")
            targets.append(self._tensor(name) if has_value else operation)
        return targets

    def _tripwire(self, request: tuple[Any, ...], targets: list[Any]) -> _Tripwire:
        if request not in self._tripwires or self._tripwires[request].is_spent:
            dependence = Dependence(self._program.module, request[0])
            pairs = zip(request[1], targets, strict=True)
            computed = [target for name, target in pairs if dependence.source(name)]
            with self._extending():
                self._tripwires[request] = _Tripwire(computed)
        return self._tripwires[request]

    def _options(self, is_first: bool, is_cancellable: bool) -> Any:
        """Tracing slows a run, so only the first of each kind is traced."""
        if not (is_first or is_cancellable):
            return None
        options = v1.RunOptions()
        options.output_partition_graphs = is_first and self._setup.log_placement is not None
        if is_first and self._setup.track_memory:
            options.trace_level = v1.RunOptions.SOFTWARE_TRACE
        if is_cancellable and self._setup.hosts is None:
            options.inter_op_thread_pool = tensorflow_graph.CANCELLABLE_POOL
        return options

    def _read_trace(self, trace: Any) -> None:
        nodes = self._program.module.main.nodes
        for node in (node for graph in trace.partition_graphs for node in graph.node):
            if node.name in nodes and (device := self._placement.find(node.device)):
                self._placement.log(node.name, device)
        steps = (node for device in trace.step_stats.dev_stats for node in device.node_stats)
        records = (r for node in steps for used in node.memory for r in used.allocation_records)
        changes = (r.alloc_bytes for r in sorted(records, key=lambda r: r.alloc_micros))
        self._peak_bytes = max(self._peak_bytes, max(itertools.accumulate(changes), default=0))

    @functools.cached_property
    def _readers(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """For each variable, whether it is initialized, and its value."""
        tests, reads = {}, {}
        with self._extending():
            for node in self._variables:
                name, variable = node.name, self._tensor(node.name)
                if node.op.name == "VarHandleOp":
                    dtype = node.op.attr("dtype").code
                    tests[name] = tf.raw_ops.VarIsInitializedOp(resource=variable)
                    reads[name] = tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype)
                else:
                    tests[name] = tf.raw_ops.IsVariableInitialized(ref=variable)
                    reads[name] = variable
        return tests, reads

    def variables(self) -> dict[str, Array]:
        with _explained():
            tests, reads = self._readers
            ready = self._session.run(tests)
            values = self._session.run({name: reads[name] for name in reads if ready[name]})
        return {name: _as_array(value).copy() for name, value in values.items()}

    def memory(self) -> MemoryStats:
        ops = {node.op for node in self._program.module.main.nodes.values()}
        held = sum(op.value.stored_bytes for op in ops if isinstance(op, Const))
        held += sum(value.nbytes for value in self.variables().values())
        return MemoryStats(held, held + self._peak_bytes)

    def close(self) -> None:
        self._session.close()


class _Tripwire:
    """Cancels a step and keeps the session, for which TensorFlow has no call.

    The step also waits on a queue that it fills when it is done. Closing the queue fails the step.
    """

    def __init__(self, targets: list[Any]) -> None:
        self.is_spent = False
        queue = tf.queue.FIFOQueue(1, tf.bool, shapes=[()])
        self._close = queue.close(cancel_pending_enqueues=True)
        with tf.control_dependencies(targets):
            finished = tf.raw_ops.ControlTrigger()  # It fires after a branch not taken, too.
        with tf.control_dependencies([finished]):
            filled = queue.enqueue(True)
        self._targets = [filled, queue.dequeue()]

    @contextlib.contextmanager
    def armed(self, session: Any, cancelled: threading.Event) -> Iterator[list[Any]]:
        if cancelled.is_set():
            raise CancelledError
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                if cancelled.is_set():
                    self.is_spent = True
                    # In this thread, as the step may hold all of the session's.
                    session.run(self._close, options=v1.RunOptions(inter_op_thread_pool=-1))
                    return

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield self._targets
        except tf.errors.OpError:
            was_cancelled, self.is_spent = self.is_spent, True
            if was_cancelled:
                raise CancelledError from None
            raise
        finally:
            done.set()
            watcher.join()


def _as_array(value: Any) -> Array:
    return np.asarray(value, object if isinstance(value, bytes) else None)


@contextlib.contextmanager
def _explained(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except tf.errors.UnavailableError as error:
        raise PeerError(f"a task has stopped or cannot be reached: {_cause(error)}") from None
    except tf.errors.OpError as error:
        raise RunError(prefix + _cause(error)) from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise RunError(prefix + " ".join(str(error).split())) from None


def _cause(error: Any) -> str:
    """TensorFlow's message, without the Python stack that made each node."""
    message = str(error.message)
    named = re.search(r"\[\[(?:\{\{)?node ([^\s}\]]+)", message)
    node = named[1] if named else getattr(error.node_def, "name", "")
    text = message.partition("Original stack trace")[0].rpartition("\nNode: ")[2]
    text = re.sub(r"\A'.*'\n|\{\{function_node [^}]*\}\}|\t \[\[.*\]\]", "", text)
    text = " ".join(re.sub(r"\{\{node ([^}]*)\}\}", r"\1", text).split())
    return f"node {node!r} failed: {text}" if node else text
