"""Runs the float model and its narrower forms on the samples."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from graphwright.analysis.program import Program
from graphwright.executors.interface import Executor
from graphwright.executors.setup import Setup
from graphwright.ir import Array
from graphwright.support.errors import InputError, RunError
from graphwright.tools.verification.trials import Runner, Trial

Run = Callable[[Mapping[str, Array]], list[Array]]
PLAIN = Setup(absent_device="silent", engine_optimizes=False, track_memory=False)


@contextlib.contextmanager
def opened(
    program: Program,
    executor: Executor,
    feeds: Mapping[str, Array],
    fetches: Sequence[str],
    allow_side_effects: bool,
    setup: Setup,
) -> Iterator[Run]:
    """Yield a function from feeds like these to the fetches. Only harmless ops may run."""
    trial = Trial(feeds, fetches, {})
    with _explained():
        session = Runner(program, executor, allow_side_effects).open(trial, setup)

    def run(given: Mapping[str, Array]) -> list[Array]:
        with _explained(), warnings.catch_warnings(action="ignore"):
            results = session.run(Trial(given, fetches, {}).feeds_of(program), fetches)
        return list(map(np.asarray, results))

    with session:
        yield run


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        raise type(error)(f"the model cannot run on the samples: {error}") from error
