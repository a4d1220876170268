"""The one options model behind the command line, the Python API, the service and job files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphwright import hardware as hardware_presets
from graphwright.errors import InputError, check_choice
from graphwright.protos.hardware_pb2 import Hardware
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

if TYPE_CHECKING:
    from graphwright.protos.session_config_pb2 import OptimizerOptions

TARGETS = ("portable", "cpu", "gpu", "tpu")
XLA_SCOPES = ("off", "regions", "graph")
WEIGHT_FORMS = ("unchanged", "float16", "int8")
PRECISION_CLASSES = ("allow", "infer", "clear", "deny")
_MAX_REPLICAS = 1024


@dataclass(frozen=True)
class Options:
    """`graphwright.settings` describes each field, and how users spell it."""

    config: RewriterConfig = field(default_factory=RewriterConfig)
    optimizer_options: OptimizerOptions | None = None
    """From a config that was given as a ConfigProto."""
    fetches: tuple[str, ...] = ()
    feeds: tuple[str, ...] = ()
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    trust_shapes: bool = False
    target: str = "portable"
    exact: bool = False
    fold_limit: int = 100 * 1024
    disabled_rules: tuple[str, ...] = ()
    inference_only: bool = False

    freeze: bool = False
    signatures: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    bindings: Mapping[str, str] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    clear_devices: bool = False
    devices: Mapping[str, str] = field(default_factory=dict)
    store_weights: str = "unchanged"

    hardware: Hardware | None = None
    memory_limit: int | None = None
    precision_classes: Mapping[str, str] = field(default_factory=dict)
    to_float32: bool = False
    onednn: bool = False
    xla: str = "off"
    shards: Mapping[str, int] = field(default_factory=dict)
    shard_optimizer: bool = False
    bucket_size: int = 16 * 2**20

    files: Mapping[str, Path] = field(default_factory=dict, compare=False)
    """Those that the run uses besides the model, by their role. No output may overlap them."""

    def __post_init__(self) -> None:
        check_choice("target", self.target, TARGETS)
        check_choice("xla scope", self.xla, XLA_SCOPES)
        check_choice("form of weights", self.store_weights, WEIGHT_FORMS)
        if self.exact and self.store_weights != "unchanged":
            raise InputError("--exact cannot hold with --store-weights, which rounds them")
        if self.onednn and self.target != "cpu":
            raise InputError(f"--onednn is for --target cpu, but the target is {self.target}")
        for name in self.precision_classes.values():
            check_choice("precision class", name, PRECISION_CLASSES)
        for name in ("fold_limit", "memory_limit", "bucket_size"):
            if (size := getattr(self, name) or 0) < 0:
                raise InputError(
                    f"the {name.replace('_', ' ')} must not be negative, but is {size}"
                )
        for name, dims in self.shapes.items():
            if not all(dim is None or (type(dim) is int and 0 <= dim < 2**63) for dim in dims):
                raise InputError(f"the shape of {name!r} must hold sizes or None, not {dims}")
        if not 1 <= self.replicas <= _MAX_REPLICAS:
            raise InputError(
                f"set auto_parallel.num_replicas to the number of devices, 1 to {_MAX_REPLICAS}: "
                f"it is {self.replicas}"
            )
        if self.exact and self.replicas > 1:
            raise InputError("--exact cannot hold for replicas, which add in another order")
        if self.hardware is not None:
            kind = self.device.kind
            if self.target not in ("portable", kind):
                raise InputError(f"the hardware is a {kind}, but the target is {self.target}")

    def using(self, **sources: object) -> Options:
        """These options with more `files`. A source that is not the name of a file is ignored."""
        found = {
            f"the {role.replace('_', ' ')}": Path(source).resolve()
            for role, source in sources.items()
            if isinstance(source, str | os.PathLike) and os.path.isfile(source)  # noqa: PTH113
        }
        return replace(self, files={**self.files, **found})

    @property
    def replicas(self) -> int:
        """For how many devices the result is."""
        config = self.config
        listed = [*config.optimizers, *(entry.name for entry in config.custom_optimizers)]
        is_asked = (config.auto_parallel.enable or self.shards) and not config.optimizers
        is_on = (is_asked or "autoparallel" in listed) and not config.disable_meta_optimizer
        return config.auto_parallel.num_replicas if is_on else 1

    @property
    def has_global_jit(self) -> bool:
        """Whether the config has a session compile all that it can with XLA."""
        return self.optimizer_options is not None and self.optimizer_options.global_jit_level > 0

    @property
    def device(self) -> Hardware:
        """The stated hardware with every field filled in, or a typical device of the target."""
        return hardware_presets.complete(self.hardware, self.target)
