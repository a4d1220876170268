"""The one options model behind the command line and the Python API."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphwright.errors import InputError, suggestion
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

TARGETS = ("portable", "cpu", "gpu", "tpu")
DEFAULT_FOLD_LIMIT = 100 * 1024


@dataclass(frozen=True)
class Options:
    config: RewriterConfig = field(default_factory=RewriterConfig)
    fetches: tuple[str, ...] = ()
    feeds: tuple[str, ...] = ()
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    """Shapes that the user states for feeds; None is a size that varies."""
    trust_shapes: bool = False
    target: str = "portable"
    exact: bool = False
    fold_limit: int = DEFAULT_FOLD_LIMIT
    """Folding makes no constant of this many bytes, unless it frees as many."""

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            hint = suggestion(str(self.target), TARGETS) or f" Choose from {', '.join(TARGETS)}."
            raise InputError(f"unknown target {self.target!r}.{hint}")
        if self.fold_limit < 0:
            raise InputError(f"the fold limit must not be negative, but is {self.fold_limit}")
        for name, dims in self.shapes.items():
            if not all(dim is None or (type(dim) is int and 0 <= dim < 2**63) for dim in dims):
                raise InputError(f"the shape of {name!r} must hold sizes or None, not {dims}")
