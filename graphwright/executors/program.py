"""A graph together with all that it needs in order to run."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from graphwright.errors import concerning
from graphwright.formats import checkpoints, gradients, graph_def, restoring, startup
from graphwright.formats.model import Model, Part
from graphwright.formats.references import node_name
from graphwright.ir import Array, Module, Tensor
from graphwright.ops import OpTable


@dataclass(eq=False)
class Program:
    """A session first sets the `saved` variables, then runs `initializers` with `assets` fed."""

    part: Part
    origin: str = "the model"
    saved: Mapping[str, Array] = field(default_factory=dict)
    """By the name of the variable's node in the main graph. Read when asked for."""
    initializers: Sequence[str] = ()
    """Nodes to run once, in this order: they fill tables, and variables that are not saved."""
    assets: Mapping[str, Array] = field(default_factory=dict)
    """From a tensor's name to the path to feed it."""
    ops: OpTable = field(default_factory=OpTable)

    @classmethod
    def of(
        cls, model: Model, tags: Sequence[str] = (), initializers: Sequence[str] = ()
    ) -> Program:
        """`initializers` run after the model's own."""
        part = startup.tagged(model, tags)
        own = startup.initializers(part.header)
        program = cls(part, model.origin)
        with concerning(model.origin):
            nodes = program.module.main.nodes
            assets = startup.assets(part.header)
        # Freezing tools leave collections that name nodes which have gone.
        program.initializers = (*(name for name in own if name in nodes), *initializers)
        program.saved = saved = checkpoints.Saved(model, part, program.module)
        if saved.restored.tables:
            program._refill_tables(saved)
        if model.folder is not None:
            program.assets = {
                asset.tensor_info.name: _text(startup.asset_path(model.folder, asset))
                for asset in assets
                if node_name(asset.tensor_info.name) in nodes
            }
        return program

    def _refill_tables(self, saved: checkpoints.Saved) -> None:
        """A session sets variables only, so the saved contents of tables join the graph."""
        graph, setters = self.module.main, []
        for name, sources in saved.restored.tables.items():
            contents = [Tensor.of(saved.read(source, name)) for source in sources]
            setters.append(restoring.set_to(graph, graph.nodes[name], contents, self.ops).name)
        self.part = Part(graph_def.write(self.module), self.part.header)
        self.initializers = (*setters, *self.initializers)

    @functools.cached_property
    def custom_gradients(self) -> dict[str, gradients.StoredGradient]:
        """Those that a SavedModel stores, by `_gradient_op_type`."""
        saved = self.saved.restored.variables if isinstance(self.saved, checkpoints.Saved) else {}
        variables = {source.key: name for name, source in saved.items()}
        return gradients.registered(self.module, self.part.header.object_graph_def, variables)

    @functools.cached_property
    def module(self) -> Module:
        """Shared by all sessions, so none may edit it."""
        return graph_def.read(self.part.graph_bytes, self.ops)


def _text(path: Path) -> Array:
    return np.array(os.fsencode(path.absolute()), object)
