"""A graph together with all that it needs in order to run."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphwright.formats import graph_def
from graphwright.formats.model import Model, Part
from graphwright.ir import Array, Module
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
        return cls(model.parts[0], model.origin, initializers=initializers)

    @functools.cached_property
    def module(self) -> Module:
        """Shared by all sessions, so none may edit it."""
        return graph_def.read(self.part.graph_bytes, self.ops)
