"""What a run reports."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field

FORMAT_VERSION = 1


@dataclass
class PassReport:
    """One pass, summed over all rounds, graphs and functions."""

    name: str
    seconds: float = 0.0
    rules: dict[str, int] = field(default_factory=dict)
    """How often each rule fired."""
    error: str | None = None
    """Why the pass failed. Its changes were then undone."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The nodes that it could not handle, and why. One in a function is `node@function`."""

    @property
    def changes(self) -> int:
        return sum(self.rules.values())


@dataclass
class Report:
    """Nodes are counted in the main graph and all functions, constants included. Bytes are
    those of the binary graph, without a SavedModel's variables and assets."""

    format: str
    nodes_before: int = 0
    nodes_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    seconds: float = 0.0
    timed_out: bool = False
    fetches: list[str] = field(default_factory=list)
    feeds: list[str] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was inferred or left alone."""
    warnings: list[str] = field(default_factory=list)
    """What was asked for but not done."""

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        for entry, source in zip(content["passes"], self.passes, strict=True):
            entry["changes"] = source.changes
        return json.dumps(content, indent=2) + "\n"


def listing(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
