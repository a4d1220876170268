"""The interpreter. Each value lives in a numbered slot until its last use."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from graphwright.executors.interface import CancelledError
from graphwright.executors.numpy.state import (
    SessionState,
    Suspendable,
    VariableBuffer,
    is_exclusive,
)
from graphwright.support.errors import GraphwrightError, RunError

DEAD: Any = type("Dead", (), {})()
"""What a branch that is not taken computes."""

_Work = Generator[str, None, None]
_WORTH_REUSING_BYTES = 2**14


@dataclass(slots=True, eq=False)
class Instruction:
    """A kernel, with the slots that it reads and writes."""

    label: str
    kernel: Callable[..., Any]
    dtypes: Sequence[np.dtype[Any] | None] = ()
    """The outputs' types. None for one that need not be an array."""
    suspends: bool = False
    """The kernel is a generator: see `Suspendable`."""
    in_place: bool = False
    """The kernel is element-wise, and takes `out=`."""
    dereferences: Sequence[int] = ()
    """The operands that may be references, of which the kernel wants the values."""
    is_dead: Callable[[list[Any], list[Any]], bool] | None = None
    """Tests the operands and the control inputs. None if nothing in the graph is ever dead."""
    inputs: Sequence[int] = ()
    controls: Sequence[int] = ()
    outputs: Sequence[int | None] = ()
    """None for an output that nothing reads."""
    done: int | None = None
    """The slot that control edges from this instruction read."""
    frees: list[int] = field(default_factory=list)

    def _operands(self, slots: list[Any], frees: Sequence[int]) -> list[Any] | None:
        """Load the operands, or mark the outputs dead and return None."""
        operands = [slots[i] for i in self.inputs]
        dead = self.is_dead and self.is_dead(operands, [slots[i] for i in self.controls])
        for slot in frees:
            slots[slot] = None
        if dead:
            for output in (*self.outputs, self.done):
                if output is not None:
                    slots[output] = DEAD
            return None
        for i in self.dereferences:
            if type(operands[i]) is VariableBuffer:
                operands[i] = operands[i].read()
        return operands

    def _store(self, result: Any, slots: list[Any], state: SessionState) -> None:
        results = result if type(result) is list else () if result is None else (result,)
        for value, dtype, slot in zip(results, self.dtypes, self.outputs, strict=True):
            if slot is not None:
                slots[slot] = value = value if dtype is None else np.asarray(value, dtype)
                if type(value) is np.ndarray:
                    state.tracker.enter(value)
        if self.done is not None:
            slots[self.done] = True

    def execute(self, slots: list[Any], frees: Sequence[int], state: SessionState) -> None:
        """Run a kernel that does not suspend, and clear the slots in `frees`."""
        try:
            if (operands := self._operands(slots, frees)) is None:
                return
            if self.in_place:
                self._store(self.kernel(out=_reusable(operands), *operands), slots, state)  # noqa: B026
            else:
                self._store(self.kernel(*operands), slots, state)
        except Exception as error:
            self._fail(error)

    def start(self, slots: list[Any], frees: Sequence[int], state: SessionState) -> _Work:
        """Run a kernel that may suspend, as a generator."""
        state.progress += 1
        try:
            if (operands := self._operands(slots, frees)) is not None:
                self._store((yield from self.kernel(operands)), slots, state)
        except Exception as error:
            self._fail(error)
        state.progress += 1

    def _fail(self, error: Exception) -> NoReturn:
        if isinstance(error, GraphwrightError):
            raise error
        reason = "calls nest too deep" if isinstance(error, RecursionError) else str(error)
        raise RunError(f"{self.label} failed: {reason or type(error).__name__}") from error


def _reusable(operands: list[Any]) -> Any:
    """Find an operand that has the result's shape, and that nothing will read again."""
    for i in range(len(operands)):
        if operands[i].nbytes >= _WORTH_REUSING_BYTES and is_exclusive(operands, i):
            fits = len(operands) == 1 or np.broadcast(*operands).shape == operands[i].shape
            if fits:
                return operands[i]
    return None


@dataclass(eq=False)
class Block:
    """A graph, a function's body or one iteration of a loop. The arguments take the first slots."""

    instructions: list[Instruction]
    constants: list[Any]
    """What each slot starts with."""
    results: list[int]
    state: SessionState

    def run(self, arguments: list[Any]) -> Suspendable:
        """Run the instructions and return the results. The list of arguments is emptied."""
        state, slots = self.state, self.constants.copy()
        slots[: len(arguments)] = arguments
        arguments.clear()
        self._check_cancelled()
        is_cancelled = state.cancelled.is_set
        for position, instruction in enumerate(self.instructions):
            if is_cancelled():
                self._check_cancelled()
            if not instruction.suspends:
                instruction.execute(slots, instruction.frees, state)
                continue
            work = instruction.start(slots, instruction.frees, state)
            if (reason := next(work, None)) is not None:
                left = self.instructions[position:]
                yield from self._run_around({instruction: work}, left, slots, reason)
                break
        return [slots[i] for i in self.results]

    def _check_cancelled(self) -> None:
        if self.state.cancelled.is_set():
            raise CancelledError

    def _run_around(
        self,
        started: dict[Instruction, _Work],
        left: list[Instruction],
        slots: list[Any],
        reason: str,
    ) -> _Work:
        """Run all that does not depend on a suspended instruction, until none is left."""
        finished: set[Instruction] = set()
        while True:
            unknown: set[int | None] = set()
            for instruction in left:
                if instruction in finished:
                    continue
                self._check_cancelled()
                if not unknown.isdisjoint((*instruction.inputs, *instruction.controls)):
                    pass
                elif not instruction.suspends:
                    instruction.execute(slots, (), self.state)
                    finished.add(instruction)
                else:
                    work = started.setdefault(instruction, instruction.start(slots, (), self.state))
                    if (blocked_on := next(work, None)) is None:
                        finished.add(instruction)
                    reason = blocked_on or reason
                if instruction not in finished:
                    unknown.update((*instruction.outputs, instruction.done))
            # A slot's last reader is last only among instructions that finish in order.
            count = next((i for i, each in enumerate(left) if each not in finished), len(left))
            for instruction in left[:count]:
                for slot in instruction.frees:
                    slots[slot] = None
            if not (left := left[count:]):
                return
            yield reason
