"""The optimized model in floats, and all that running it on the samples shows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from graphwright import executors
from graphwright.analysis.calibration import Calibration
from graphwright.analysis.cost import CostModel, Estimate
from graphwright.analysis.program import Program
from graphwright.config.options import Options
from graphwright.executors.interface import Executor
from graphwright.executors.setup import Setup
from graphwright.formats import arrays, graph_def, linking, references
from graphwright.formats.model import Model
from graphwright.formats.signature_keys import OUTPUT
from graphwright.ir import TensorType, Value
from graphwright.ops import OpTable
from graphwright.optimizer import interface, preparation
from graphwright.optimizer.outcome import OutputError
from graphwright.passes.quantization.sites import Sites
from graphwright.passes.surgery import names
from graphwright.rewrite import Workspace
from graphwright.support.errors import InputError
from graphwright.tools.calibration import running
from graphwright.tools.calibration.error import ErrorSum
from graphwright.tools.calibration.samples import Feeds, Samples, served

_FEWEST_FOR_BOUND = 32


class Subject:
    """It was made from `original` with `options`. `folder` takes its results on some samples."""

    def __init__(
        self,
        model: Model,
        original: Model,
        options: Options,
        folder: Path,
        progress: Callable[[str], None],
        allow_side_effects: bool,
    ) -> None:
        self.options = options = dataclasses.replace(
            options,
            fetches=tuple(map(options.renamed, options.fetches)),
            feeds=tuple(map(options.renamed, options.feeds)),
            shapes={options.renamed(name): dims for name, dims in options.shapes.items()},
        )
        self.progress, self._allows = progress, allow_side_effects
        self.program = program = Program.of(model)
        header, module = program.part.header, graph_def.reread(program.module, ops := OpTable())
        resolved = names.resolved(options, header, module.main.nodes)
        referred = references.references(header, module.main.nodes)
        found = interface.resolve(module, ops, referred, resolved, options.trust_shapes)
        self.workspace = Workspace(module, ops, resolved, keep_gradients=False, is_frozen=True)
        self.graph = preparation.prepare_main(self.workspace, found).graph
        """A copy with types and roles."""
        self.outputs = self._outputs(resolved)
        """From the names in the report to those of tensors."""
        self.fetches = list(self.outputs.values())
        self.samples = Samples(options, original, program, self.fetches, progress)
        self.calibration = Calibration()
        self.sites = Sites(self.graph, self.calibration)
        self._folder, self._margins = folder, np.ones(len(self.fetches))

    def _outputs(self, options: Options) -> dict[str, str]:
        program, signatures = self.program, served(self.program)
        stated = {x: program.keys().key_of(x, OUTPUT) for x in options.fetches}
        for key, request in signatures.items() if not (stated and options.is_for_onnx) else ():
            prefix = f"{key}/" * (len(signatures) > 1)
            stated |= {x: prefix + program.keys(key).key_of(x, OUTPUT) for x in request.fetches}
        fetches = program.subgraph((), stated).fetches
        found = {
            repr(x): k for x, k in zip(fetches, stated.values(), strict=True) if type(x) is Value
        }
        if not found:
            raise InputError("the error needs an output to be measured on; give --fetch")
        return {name: tensor for tensor, name in found.items()}

    def opened(
        self,
        fetches: Sequence[str],
        program: Program | None = None,
        executor: Executor | None = None,
        more: Feeds | None = None,
        setup: Setup = running.PLAIN,
    ) -> contextlib.AbstractContextManager[running.Run]:
        """Open it, or a program with its inputs and `more`, by default on the fastest executor."""
        feeds = self.samples.first | (more or {})
        chosen = executor or executors.load(executors.AUTO)
        return running.opened(program or self.program, chosen, feeds, fetches, self._allows, setup)

    @functools.cached_property
    def estimate(self) -> Estimate:
        """Of the nodes that a run on the first sample needs."""
        nodes, fed = self.graph.nodes, self.samples.first.items()
        given = {linking.find_value(self.graph, name): x.shape for name, x in fed}
        inputs = {
            v.node: [TensorType(x.dtype, given.get(x)) for x in v.node.outputs] for v in given
        }
        results = [nodes[references.node_name(name)] for name in self.fetches]
        model = CostModel(self.workspace.module, self.options.device)
        return model.estimate(self.graph, results, inputs)

    def _trial_runs(self, title: str) -> Iterator[tuple[bool, Feeds]]:
        """Yield the held-back feeds, and then others if those are few. Each says which it is."""
        yield from ((True, feeds) for feeds in self.samples.for_judging(title))
        if (more := _FEWEST_FOR_BOUND - self.samples.held_back) > 0:
            yield from ((False, feeds) for feeds in self.samples.for_fitting(title, more))

    @functools.cached_property
    def _expected(self) -> list[Path]:
        files: list[Path] = []
        with self.opened(self.fetches) as run:
            for _, feeds in self._trial_runs("running in float32"):
                files.append(self._folder / f"{len(files)}.npz")
                arrays.write(files[-1], {str(i): y for i, y in enumerate(run(feeds))})
        return files

    def errors(self, program: Program, executor: Executor) -> tuple[list[OutputError], float]:
        """Compare another form with this one: on the held-back samples, and as an upper bound."""
        held, whole = ([ErrorSum() for _ in self.fetches] for _ in range(2))
        files, runs = self._expected, self._trial_runs("measuring the error")
        with self.opened(self.fetches, program, executor) as run:
            for file, (is_held_back, feeds) in zip(files, runs, strict=True):
                pairs = zip(arrays.read(file).values(), run(feeds), strict=True)
                for index, (want, got) in enumerate(pairs):
                    for sums in (held, whole) if is_held_back else (whole,):
                        sums[index].add(want, got)
        own = np.array([each.error for each in held])
        bounds = np.array([[each.error * each.margin for each in x] for x in (held, whole)]).max(0)
        # If the held-back samples flattered one form, they may flatter the next.
        is_known = (own > 0) & np.isfinite(bounds)
        ratios = np.divide(bounds, own, out=np.ones(len(own)), where=is_known)
        self._margins = np.maximum(self._margins, ratios)
        bound = float(np.maximum(bounds, self._margins * own).max())
        return list(map(ErrorSum.named, held, self.outputs)), bound
