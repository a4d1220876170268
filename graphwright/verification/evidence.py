"""Runs the original model, to find the trials that it takes and the results to expect."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from graphwright.errors import InputError, RunError
from graphwright.executors import feeding, requests, samples
from graphwright.executors.dependence import Dependence
from graphwright.executors.interface import Executor, host_array
from graphwright.executors.program import Program
from graphwright.executors.requests import Request
from graphwright.executors.samples import Guess
from graphwright.formats import arrays
from graphwright.formats.references import node_name
from graphwright.ir import Array, Effect, Shape
from graphwright.ops.random import Sample
from graphwright.ops.state import Variable, updates_variable
from graphwright.options import Options
from graphwright.surgery import binding
from graphwright.verification import Check, obstacles, tolerances
from graphwright.verification.trials import VARIABLE, Trial

_OPENINGS = Guess(batch=2), Guess(batch=1, is_positive=True)
_SIZES_AND_RANKS = (32, 2), (4, 2), (96, 4), (256, 1), (1, 0)
_MOST_FETCHES_TRIED_ALONE = 16


class Exhibit(NamedTuple):
    trial: Trial
    expected: dict[str, Array]


class Evidence:
    def __init__(
        self, program: Program, executor: Executor, options: Options, check: Check, replicas: int
    ) -> None:
        self._replicas = replicas
        self.program, self._executor, self._options, self._check = program, executor, options, check
        self.exhibits: list[Exhibit] = []
        self.uncompared: dict[str, str] = {}
        given = check.inputs
        given = arrays.read(Path(given)) if isinstance(given, str | os.PathLike) else given
        self._given = {
            name: host_array(x) for name, x in feeding.converted(program, given or {}).items()
        }
        bound = binding.values(program.module, program.part.header, options)
        self._given |= {node.name: value for node, value in bound.items()}
        feeding.check_names(program, options.fetches, "fetch")
        feeding.check_names(program, (*options.feeds, *options.shapes), "feed")
        wanted = list(requests.signatures(program).values())
        fetches = list(options.fetches) or ([] if wanted else requests.ends(program))
        kinds = {name: requests.sets_up(program, name) for name in fetches}
        self._tables = self._runnable([], [name for name in fetches if kinds[name] == "tables"])
        self._variables = self._first_values([n for n in fetches if kinds[n] == "variables"])
        for request in (*wanted, Request([name for name in fetches if not kinds[name]], {})):
            self._gather(request)

    def _runnable(self, feeds: list[str], fetches: list[str]) -> list[str]:
        def refusal(names: list[str]) -> str | None:
            allow = self._check.allow_side_effects
            return obstacles.refusal(self.program, self._executor, feeds, names, allow)

        reasons = (
            {name: refusal([name]) for name in fetches} if fetches and refusal(fetches) else {}
        )
        self.uncompared |= {name: reason for name, reason in reasons.items() if reason}
        kept = (name for name in fetches if not reasons.get(name))
        return [
            name if obstacles.is_tensor(self.program, name) else f"^{node_name(name)}"
            for name in kept
        ]

    def _first_values(self, initializers: list[str]) -> dict[str, Array]:
        """Both models start from the same: saved, else initialized, else seeded."""
        program, values = self.program, dict[str, Array]()
        if targets := [f"^{node_name(name)}" for name in self._runnable([], initializers)]:
            trial = Trial({}, [], {}, targets, writes=True)
            try:
                first = trial.run(program, self._executor)
                values = {name.removeprefix(VARIABLE): x for name, x in first.items()}
                self._keep(trial, first, targets)
            except (RunError, InputError) as error:
                self.uncompared |= dict.fromkeys(initializers, f"the original fails: {error}")
        for name, node in program.module.main.nodes.items():
            is_open = (
                isinstance(node.op, Variable) and name not in values and name not in program.saved
            )
            if is_open and (drawn := samples.variable(node, self._check.seed)) is not None:
                values[name] = drawn
        return {name: x for name, x in values.items() if name not in program.saved}

    def _gather(self, request: Request) -> None:
        fed = _distinct(self.program, [*self._given, *self._options.feeds, *request.feeds])
        fetches = self._runnable(fed, request.fetches)
        if not fetches or (failure := self._try(request, fed, fetches)) is None:
            return
        if len(fetches) > _MOST_FETCHES_TRIED_ALONE:
            self.uncompared |= dict.fromkeys(fetches, failure)
            return
        for name in fetches:
            if reason := failure if len(fetches) == 1 else self._try(request, fed, [name]):
                self.uncompared[name] = reason

    def _try(self, request: Request, fed: list[str], fetches: list[str]) -> str | None:
        """Why the original cannot be run, or None once it has been."""
        program, failure, count = self.program, None, len(self.exhibits)
        unfed = [node.name for node in requests.unfed(program, fed, fetches)]
        stated = {node_name(name): dims for name, dims in self._options.shapes.items()}
        open_feeds: dict[str, Shape | None] = {
            name: stated.get(node_name(name), request.feeds.get(name))
            for name in (*fed, *unfed)
            if name not in self._given
        }
        nodes = Dependence(program.module, [*fed, *unfed]).running(fetches)
        writes = any(
            node.op.effect is Effect.WRITES and updates_variable(node.op.name) for node in nodes
        )
        for opening in _OPENINGS if open_feeds else _OPENINGS[:1]:
            for feeds in self._inputs(open_feeds, opening):
                trial = Trial(self._given | feeds, fetches, self._variables, self._tables, writes)
                try:
                    self._keep(trial, trial.run(program, self._executor), fetches)
                    break
                except (RunError, InputError) as error:
                    failure = failure or error
        if len(self.exhibits) > count:
            return None
        inputs = "seeded inputs, so give --inputs" if open_feeds else "these inputs"
        return f"the original fails on {inputs}: {str(failure)[:300]}"

    def _inputs(
        self, open_feeds: Mapping[str, Shape | None], opening: Guess
    ) -> Iterator[dict[str, Array]]:
        """With the next guess at the unknown sizes, for as long as there is another."""
        sizes_given = (len(x) for x in self._given.values() if x.ndim)
        batch = next(sizes_given, opening.batch * self._replicas)
        tried = []
        for size, rank in _SIZES_AND_RANKS:
            guess = opening._replace(batch=batch, size=size, rank=rank)
            feeds = samples.sample(self.program, open_feeds, guess, self._check.seed)
            if (sizes := [x.shape for x in feeds.values()]) not in tried:
                tried.append(sizes)
                yield feeds

    def _keep(self, trial: Trial, results: dict[str, Array], roots: list[str]) -> None:
        """Less the results that come out differently each time."""
        program, dependence = self.program, Dependence(self.program.module, trial.feeds)
        if culprit := next(filter(obstacles.is_unseeded, dependence.running(roots)), None):
            reason = f"it depends on {culprit.name} ({culprit.op.name}), which has no seed"
            repeats = [trial.run(program, self._executor) for _ in range(2)]
            for name, x in list(results.items()):
                # A coarse result may repeat by chance, so only a float's doing so proves anything.
                cone = dependence.running([name]) if name in roots else []
                is_coarse = not tolerances.is_inexact(x) and any(map(obstacles.is_unseeded, cone))
                if is_coarse or any(tolerances.distance(x, again[name]) for again in repeats):
                    del results[name]
                    self.uncompared[name if trial.fetches else f"the first value of {name}"] = (
                        reason
                    )
        if self._replicas > 1 and trial.feeds:
            for name in list(results):
                cone = dependence.running([name] if name in roots else roots)
                if culprit := next((node for node in cone if isinstance(node.op, Sample)), None):
                    del results[name]
                    self.uncompared[name] = f"each replica draws its own numbers for {culprit.name}"
        self.exhibits.append(Exhibit(trial, results))


def _distinct(program: Program, names: list[str]) -> list[str]:
    """`x` and `x:0` are one tensor, and the first spelling wins."""
    by_value = {feeding.fed_value(program, name): name for name in reversed(names)}
    return list(reversed(by_value.values()))
