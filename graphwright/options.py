"""The one options model behind the command line, the Python API, the service and job files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from graphwright import hardware as hardware_presets
from graphwright.errors import InputError, check_choice
from graphwright.protos.hardware_pb2 import Hardware
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

TARGETS = ("portable", "cpu", "gpu", "tpu")
PRECISION_CLASSES = ("allow", "infer", "clear", "deny")


@dataclass(frozen=True)
class Options:
    """`graphwright.settings` describes each field, and how users spell it."""

    config: RewriterConfig = field(default_factory=RewriterConfig)
    fetches: tuple[str, ...] = ()
    feeds: tuple[str, ...] = ()
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    trust_shapes: bool = False
    target: str = "portable"
    exact: bool = False
    fold_limit: int = 100 * 1024
    disabled_rules: tuple[str, ...] = ()
    inference_only: bool = False

    hardware: Hardware | None = None
    memory_limit: int | None = None
    precision_classes: Mapping[str, str] = field(default_factory=dict)
    to_float32: bool = False

    def __post_init__(self) -> None:
        check_choice("target", self.target, TARGETS)
        for name in self.precision_classes.values():
            check_choice("precision class", name, PRECISION_CLASSES)
        for name in ("fold_limit", "memory_limit"):
            if (size := getattr(self, name) or 0) < 0:
                raise InputError(
                    f"the {name.replace('_', ' ')} must not be negative, but is {size}"
                )
        for name, dims in self.shapes.items():
            if not all(dim is None or (type(dim) is int and 0 <= dim < 2**63) for dim in dims):
                raise InputError(f"the shape of {name!r} must hold sizes or None, not {dims}")
        if self.hardware is not None:
            kind = self.device.kind
            if self.target not in ("portable", kind):
                raise InputError(f"the hardware is a {kind}, but the target is {self.target}")

    @property
    def device(self) -> Hardware:
        """The stated hardware with every field filled in, or a typical device of the target."""
        return hardware_presets.complete(self.hardware, self.target)
