"""How others follow a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graphwright.ir import Function, Module, Node
from graphwright.rewrite.rules import RuleSet

if TYPE_CHECKING:
    from graphwright.rewrite.context import Context, Workspace


class HaltError(Exception):
    """Ends the run with the graph as it is. Raised only between two rewrites."""


class Observer:
    """Follows a run, and may end it with `HaltError`. This one does neither."""

    def graph_read(self, module: Module) -> None:
        """A run starts, or starts again without a pass that failed."""

    def graph_resumed(self, module: Module) -> None:
        """A run that was done goes on, after calibration, with a new reading of its result."""

    def pass_starts(self, context: Context, name: str) -> None:
        """A pass is about to run on a graph."""

    def rules_applied(self, context: Context, rules: RuleSet) -> None:
        """The driver is about to apply these rules."""

    def rewritten(self, context: Context, rule: str, nodes: Sequence[Node]) -> None:
        """A rule has been applied at these nodes."""

    def replaced(self, node: Node, by: Node) -> None:
        """The readers of a node now read another. `rewritten` follows."""

    def inlined(
        self, context: Context, call: Node, callee: Function, copies: Mapping[Node, Node]
    ) -> None:
        """The nodes of a function have been copied to a call. `rewritten` follows."""

    def pass_ends(self, context: Context, name: str) -> None:
        """A pass has finished with a graph."""

    def graph_done(self, workspace: Workspace) -> None:
        """All passes have run."""
