"""The built-in executor: an interpreter over the ops' own NumPy kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphwright.errors import InputError
from graphwright.executors import placement
from graphwright.executors.interface import (
    Device,
    Executor,
    MissingOpsError,
    Session,
    Setup,
    logical_cpus,
)
from graphwright.executors.numpy import kernels
from graphwright.executors.numpy.planning import Planner
from graphwright.executors.numpy.session import NumpySession
from graphwright.executors.numpy.state import State
from graphwright.executors.program import Program
from graphwright.ir import Graph, Module, Node, Op


class NumpyExecutor(Executor):
    name = "numpy"

    def devices(self, setup: Setup) -> list[Device]:
        return logical_cpus(setup.cpu_devices)

    def missing_ops(
        self, program: Program, feeds: Iterable[str], fetches: Iterable[str]
    ) -> set[str]:
        planner = Planner(program.module, program.ops)
        at_start = planner.missing_ops(program.assets, program.initializers)
        return at_start | planner.missing_ops(feeds, fetches)

    def open(self, program: Program, setup: Setup) -> Session:
        if setup.hosts is not None:
            raise InputError("the numpy executor runs in one process: use xla or tensorflow")
        setup = placement.with_enough_cpus(setup, program)
        return NumpySession(program, setup, self.devices(setup))


EXECUTOR = NumpyExecutor()


def can_evaluate(op: Op) -> bool:
    """Whether `evaluate` takes this op: it has a kernel, and calls no function."""
    return kernels.has_kernel(op) and not op.functions


def evaluate(op: Op, *operands: Any, name: str = "") -> list[Any]:
    """The outputs of one op, which remembers nothing from call to call.

    A failure is a `RunError` that names the node `name`.
    """
    if not can_evaluate(op):
        raise MissingOpsError(EXECUTOR.name, [op.written_name])
    state = State()
    block = Planner(Module(Graph()), state=state).single(Node(name or op.name, op))
    return state.finish(block.run(list(map(kernels.as_operand, operands))))
