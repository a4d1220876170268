"""The optimized model in floats, and all that running it on the samples shows."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from graphwright import executors
from graphwright.analysis.calibration import FOLDS, Calibration, Statistics
from graphwright.analysis.cost import CostModel, Estimate
from graphwright.analysis.program import Program
from graphwright.config.options import Options
from graphwright.executors import feeding
from graphwright.executors.interface import Executor
from graphwright.formats import arrays, graph_def, references
from graphwright.formats.signature_keys import OUTPUT
from graphwright.ir import Array, TensorType, Value
from graphwright.ops import OpTable
from graphwright.optimizer import interface, preparation
from graphwright.optimizer.meta import Optimized
from graphwright.optimizer.outcome import OutputError
from graphwright.passes.quantization.sites import Sites
from graphwright.passes.surgery import names
from graphwright.rewrite import Workspace
from graphwright.support.errors import InputError
from graphwright.tools.calibration import running
from graphwright.tools.calibration.error import ErrorSum
from graphwright.tools.calibration.samples import Feeds, Samples


class Subject:
    """`options` name its inputs and outputs as it does. `folder` takes its held-back results."""

    def __init__(
        self,
        first: Optimized,
        options: Options,
        folder: Path,
        progress: Callable[[str], None],
        allow_side_effects: bool,
    ) -> None:
        self.options, self.progress, self._allows = options, progress, allow_side_effects
        self.program = program = Program.of(first.model)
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
        self.samples = Samples(options, program, self.fetches, progress)
        self.calibration = Calibration()
        self.sites = Sites(self.graph, self.calibration)
        self._folder = folder

    def _outputs(self, options: Options) -> dict[str, str]:
        program, signatures = self.program, feeding.signatures(self.program)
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
    ) -> contextlib.AbstractContextManager[running.Run]:
        """Open it, or a program with its inputs and `more`, by default on the fastest executor."""
        feeds = self.samples.first | (more or {})
        chosen = executor or executors.load(executors.AUTO)
        return running.opened(program or self.program, chosen, feeds, fetches, self._allows)

    @functools.cached_property
    def estimate(self) -> Estimate:
        """Of the nodes that a run on the first sample needs."""
        nodes, fed = self.graph.nodes, self.samples.first.items()
        given = {nodes[references.node_name(name)]: x.shape for name, x in fed}
        inputs = {node: [TensorType(node.outputs[0].dtype, shape)] for node, shape in given.items()}
        results = [nodes[references.node_name(name)] for name in self.fetches]
        model = CostModel(self.workspace.module, self.options.device)
        return model.estimate(self.graph, results, inputs)

    def gather_statistics(self) -> None:
        """Run the samples twice: for the ranges, and then for the histograms within them."""
        groups: dict[tuple[Value, ...], list[Hashable]] = defaultdict(list)
        for name, values in self.sites.values.items():
            if reached := tuple(x for x in dict.fromkeys(values) if x.node in self.estimate.work):
                groups[reached].append(name)
        fetches, found = list({repr(x): None for group in groups for x in group}), {}
        with self.opened(fetches or self.fetches) as run:
            for title, add in (
                ("calibrating ranges", Statistics.add_to_range),
                ("calibrating histograms", Statistics.add_to_histogram),
            ):
                for number, feeds in enumerate(self.samples.for_fitting(title)):
                    results = dict(zip(fetches, run(feeds), strict=False))
                    for group, x in ((g, results[repr(x)]) for g in groups for x in g):
                        if group not in found:
                            found[group] = Statistics(x.shape[-1])
                        with np.errstate(all="ignore"):
                            add(found[group], number % FOLDS, x)
                groups = {group: own for group, own in groups.items() if found[group].is_finite}
        self.calibration.statistics = {name: found[g] for g, own in groups.items() for name in own}
        layers = filter(self.sites.is_calibrated, self.sites.layers)
        self.calibration.candidates = {layer.choice for layer in layers}

    @functools.cached_property
    def _expected(self) -> list[Path]:
        files: list[Path] = []
        with self.opened(self.fetches) as run:
            for feeds in self.samples.for_judging("running in float32"):
                files.append(self._folder / f"{len(files)}.npz")
                arrays.write(files[-1], {str(i): y for i, y in enumerate(run(feeds))})
        return files

    def errors(self, program: Program, executor: Executor) -> list[OutputError]:
        """Compare another form with this one, on the samples that are held back."""
        sums, files = [ErrorSum() for _ in self.fetches], self._expected
        with self.opened(self.fetches, program, executor) as run:
            for file, feeds in zip(
                files, self.samples.for_judging("measuring the error"), strict=True
            ):
                _add(sums, arrays.read(file).values(), run(feeds))
        return list(map(ErrorSum.named, sums, self.outputs))


def _add(sums: Iterable[ErrorSum], *results: Iterable[Array]) -> None:
    for total, want, got in zip(sums, *results, strict=True):
        total.add(want, got)
