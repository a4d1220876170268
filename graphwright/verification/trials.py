"""One run of a model: from which variables, on which inputs, and what came of it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphwright.executors.interface import Executor, Session, Setup
from graphwright.executors.program import Program
from graphwright.formats import linking
from graphwright.formats.references import node_name
from graphwright.ir import Array
from graphwright.ops.state import Variable
from graphwright.verification import tolerances

VARIABLE = "variable "
_SETUP = Setup(absent_device="silent", engine_optimizes=False, track_memory=False, threads=1)


@dataclass(frozen=True)
class Trial:
    feeds: Mapping[str, Array]
    fetches: Sequence[str]
    variables: Mapping[str, Array]
    """They replace those of the model's own checkpoint."""
    initializers: Sequence[str] = ()
    writes: bool = False
    """Whether to compare the variables afterwards."""

    def opened(
        self, program: Program, executor: Executor, setup: Setup
    ) -> tuple[Session, dict[str, Array]]:
        """A session that is ready for the run, and the feeds that it takes."""
        nodes = program.module.main.nodes
        saved = {
            name: self.variables[name] if name in self.variables else program.saved[name]
            for name in {*program.saved, *self.variables}
            if name in nodes and isinstance(nodes[name].op, Variable)
        }
        initializers = *program.initializers, *self.initializers
        prepared = dataclasses.replace(program, saved=saved, initializers=initializers)
        prepared.module = program.module
        # An input that the model no longer needs may have gone.
        feeds = {name: x for name, x in self.feeds.items() if node_name(name) in nodes}
        for name in self.fetches:
            linking.find_named(program.module.main, name, "fetch")
        return executor.start(prepared, setup), feeds

    def run(self, program: Program, executor: Executor) -> dict[str, Array]:
        with warnings.catch_warnings(action="ignore"):
            session, feeds = self.opened(program, executor, _SETUP)
        with warnings.catch_warnings(action="ignore"), session:
            pairs = zip(self.fetches, session.run(feeds, self.fetches), strict=True)
            results = {name: np.array(x) for name, x in pairs if x is not None}
            variables = session.variables() if self.writes else {}
        return results | {VARIABLE + name: x for name, x in variables.items()}

    def renamed(self, spelling: Callable[[str], str]) -> Trial:
        feeds = {spelling(name): x for name, x in self.feeds.items()}
        return dataclasses.replace(self, feeds=feeds, fetches=list(map(spelling, self.fetches)))

    def nudged(self, program: Program, size: float) -> Trial:
        """With its numbers off by as much as rounding would make them."""
        draw = np.random.default_rng(0)

        def nudge(arrays: Mapping[str, Array]) -> dict[str, Array]:
            return {
                name: (x * (1 + size * draw.choice([-2, 2], x.shape))).astype(x.dtype)
                if tolerances.is_inexact(x) and x.ndim
                else x
                for name, x in arrays.items()
            }

        variables = nudge({**program.saved, **self.variables})
        return dataclasses.replace(self, feeds=nudge(self.feeds), variables=variables)
