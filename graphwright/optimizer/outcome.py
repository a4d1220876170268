"""What a run reports."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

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
        """How many rewrites the pass made."""
        return sum(self.rules.values())


@dataclass
class Cost:
    """Estimates for one run that computes all fetches. docs/usage.md says how they are made."""

    device: str
    flops: int = 0
    bytes_moved: int = 0
    peak_bytes: int = 0
    """Inputs and intermediate results, without the parameters."""
    parameters: int = 0
    parameter_bytes: int = 0
    seconds: float = 0.0
    assumptions: list[str] = field(default_factory=list)
    """What was not known, and how it was counted."""
    collectives: int = 0
    bytes_communicated: int = 0
    """The exchanges between devices in one step, and what all devices put into them."""
    nodes: int = 0
    """Those that run, but for constants and inputs. A function's count once for each caller."""


@dataclass
class Request:
    """The estimates for one request to the default signature, or else for all fetches."""

    signature: str
    shapes: dict[str, str]
    """Of the inputs, as they were counted."""
    guessed: list[str]
    """The inputs with an unknown size, which counts as 1."""
    before: Cost
    after: Cost


@dataclass
class NextStep:
    """Something more to ask for, which would change this model."""

    flags: str
    gain: str


@dataclass
class OutputError:
    """How one output differs from float32's, on the samples that calibration did not see."""

    name: str
    error: float
    top_class: float | None = None
    """The share of its rows whose largest element stays in its place."""


@dataclass
class Accuracy:
    """What a lower precision has cost. docs/precision.md says how it is measured."""

    samples: int
    held_back: int
    executor: str
    """The one that ran the result."""
    max_error: float | None = None
    outputs: list[OutputError] = field(default_factory=list)
    shares: dict[str, float] = field(default_factory=dict)
    """Of the arithmetic in products and convolutions, by precision."""
    stayed: dict[str, str] = field(default_factory=dict)
    """The layers that are not in the lowest precision, and why."""

    @property
    def error(self) -> float:
        """The largest of any output."""
        return max(output.error for output in self.outputs)


class _OnFirstUse:
    """A field that may be given a function, which is called when the field is first read."""

    def __init__(self, default: Callable[[], object] | None = None) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self._default
        if callable(value := vars(instance)[self.name]):
            value = vars(instance)[self.name] = value()
        return value

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self.name] = value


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
    weight_error: float | None = None
    """The most by which `store_weights` has changed a weight, relative to its norm."""
    replica_shares: list[float] = field(default_factory=list)
    """Each replica's FLOPs in a step, over those of one device, if the model is lowered."""
    accuracy: Accuracy | None = None
    """Only a run with samples has it."""
    cost_before: Cost | None = _OnFirstUse()  # type: ignore[assignment]
    cost_after: Cost | None = _OnFirstUse()  # type: ignore[assignment]
    request: Request | None = _OnFirstUse()  # type: ignore[assignment]
    next_steps: list[NextStep] = _OnFirstUse(list)  # type: ignore[assignment]
    target: str = ""
    disk_bytes_before: int | None = None
    disk_bytes_after: int | None = None
    """With variables and assets, which a server may not have. Saving measures the second."""

    def defer(self, **fields: Callable[[], object]) -> None:
        """Have fields worked out when first read, which callers who want only the model skip."""
        vars(self).update(fields)

    def settled(self) -> Report:
        """Works the deferred fields out, as a failure to do so adds a warning."""
        self.__getstate__()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in vars(self)}

    def to_json(self) -> str:
        """The report in its stored format."""
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self.settled())}
        for entry, source in zip(content["passes"], self.passes, strict=True):
            entry["changes"] = source.changes
        return json.dumps(content, indent=2) + "\n"
