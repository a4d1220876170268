"""The options of one optimization, each declared once.

The flags, the keyword arguments and the conversion to and from messages follow from the fields of
`Options` at run time. `make protos` generates the rest: the message and job-file fields, the
keywords' types and the table in docs/usage.md.
"""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from graphwright.config import hardware as hardware_presets
from graphwright.config.option_forms import (
    AxisPairs,
    ByteSize,
    Fraction,
    HardwareSpec,
    NameList,
    Number,
    OneOf,
    OnOff,
    OptionForm,
    Pairs,
    SampleSource,
    ShapePairs,
)
from graphwright.protos.hardware_pb2 import Hardware
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.support.errors import InputError, check_choice

if TYPE_CHECKING:
    from graphwright.protos.session_config_pb2 import OptimizerOptions

_PRECISION_CLASSES = ("allow", "infer", "clear", "deny")
_MAX_REPLICAS = 1024
DEFAULT_MAX_ERROR = 0.1
OPSETS = range(14, 25)


class Option(NamedTuple):
    """The declaration of an option."""

    group: str
    """The heading of its flag in the command's help."""
    number: int
    """Its field number in messages, which must never change."""
    field: str
    """Its name in messages and job files."""
    form: OptionForm
    markdown: str
    """What it means, with links relative to docs/."""

    @property
    def flag(self) -> str:
        """The command-line flag."""
        return "--" + self.field.replace("_", "-")

    @property
    def documentation(self) -> str:
        """The meaning and the default, as Markdown."""
        default = self.form.default_text
        return self.markdown + (f" Default: `{default}`." if default else "")

    @property
    def help(self) -> str:
        """The meaning and the default, as plain text."""
        return re.sub(r"\[(.*?)\]\(.*?\)|`", r"\1", self.documentation)


def _option(group: str, number: int, name: str, form: OptionForm, markdown: str) -> Any:
    declaration = Option(group, number, name, form, markdown)
    return field(default_factory=form.default, metadata={"option": declaration})


_interface = functools.partial(_option, "Inputs and outputs")
_surgery = functools.partial(_option, "Freezing and surgery")
_rules = functools.partial(_option, "Rules")
_device = functools.partial(_option, "Device")
_lossy = functools.partial(_option, "Precision")
_parallel = functools.partial(_option, "Many devices (auto_parallel.num_replicas says how many)")


@dataclass(frozen=True)
class Options:
    """The settings of one optimization. A field's name is also its keyword argument."""

    config: RewriterConfig = field(default_factory=RewriterConfig)
    optimizer_options: OptimizerOptions | None = None
    """From a config that was given as a ConfigProto."""

    # fmt: off
    fetches: tuple[str, ...] = _interface(2, "fetch", NameList(),
        "An output to keep, as `node` or `node:0`. "
        "Default: the signatures' outputs, else every node that nothing uses.")
    feeds: tuple[str, ...] = _interface(3, "feed", NameList(),
        "An input. The graph is [cut](surgery.md#cutting) there.")
    shapes: Mapping[str, tuple[int | None, ...]] = _interface(4, "shape", ShapePairs(),
        "State a feed's shape, and write it into the placeholder.")
    trust_shapes: bool = _interface(5, "trust_shapes", OnOff(),
        "The declared shapes of placeholders always hold.")

    freeze: bool = _surgery(11, "freeze", OnOff(),
        "[Fix the values of the variables](serving.md#freezing), and drop all that only training "
        "needs.")
    signatures: tuple[str, ...] = _surgery(12, "signature", NameList("KEY"),
        "A signature to keep. With an object graph, it needs `--freeze`. Default: all.")
    tags: tuple[str, ...] = _surgery(13, "tags", NameList("A,B"),
        "The one graph to keep, of a SavedModel with several.")
    bindings: Mapping[str, str] = _surgery(14, "bind", Pairs("NAME=VALUE", "Any"),
        "[Fix a placeholder's value](surgery.md#binding), as in `is_training=false`.")
    renames: Mapping[str, str] = _surgery(15, "rename", Pairs("OLD=NEW"),
        "[Rename](surgery.md#renaming) an input or an output.")
    clear_devices: bool = _surgery(16, "clear_devices", OnOff(),
        "Remove the device of every node.")
    devices: Mapping[str, str] = _surgery(17, "replace_device", Pairs("OLD=NEW"),
        "[Move the nodes](surgery.md#devices) of one device to another. `*` stands for all nodes.")
    constant_budget: int = _surgery(26, "constant_budget", ByteSize("4MiB"),
        "How much of a frozen SavedModel's large weights [stay constants](serving.md#weights). "
        "The others go to its checkpoint.")
    store_weights: str = _surgery(18, "store_weights",
        OneOf("form of weights", "unchanged", "float16", "int8"),
        "[Round the weights](precision.md#smaller-weights) for a smaller file. "
        "The graph still computes in float32.")

    exact: bool = _rules(7, "exact", OnOff(),
        "Apply only rules that keep every bit.")
    fold_limit: int = _rules(8, "fold_limit", ByteSize("100KiB"),
        "Fold no constant this large, unless as much is freed.")
    disabled_rules: tuple[str, ...] = _rules(9, "disable_rule", NameList(),
        "A rule not to apply, by its name in the report.")
    inference_only: bool = _rules(10, "inference_only", OnOff(),
        "Nobody will take gradients of the result, so StopGradient and custom gradients may go.")

    target: str = _device(6, "target", OneOf("target", "portable", "cpu", "gpu", "tpu", "onnx"),
        "Where the result will run. It decides the [layout](passes.md#layout) and kernels of "
        "unplaced nodes. `cpu` and `gpu` get [fused](passes.md#remap) and [block](passes.md#loop) "
        "kernels, which only TensorFlow runs. An `.onnx` output implies [ONNX](onnx.md).")
    opset: int = _device(27, "opset", Number(21, OPSETS),
        f"The version of ONNX's operators, {OPSETS[0]} to {OPSETS[-1]}.")
    hardware: Hardware | None = _device(20, "hardware", HardwareSpec(),
        "A [description of the device](usage.md#hardware), or one of "
        f"{', '.join(hardware_presets.PRESETS)}.")
    memory_limit: int | None = _device(21, "memory_limit", ByteSize(),
        "The peak that the [memory pass](passes.md#memory) aims for.")
    onednn: bool = _device(24, "onednn", OnOff(),
        "With `--target cpu`, also use the [fused kernels](passes.md#remap) that fail unless "
        "`TF_ENABLE_ONEDNN_OPTS` is 1.")
    xla: str = _device(25, "xla", OneOf("xla scope", "off", "regions", "graph"),
        "Have TensorFlow [compile](passes.md#xla) the whole graph, or its regions between layers.")

    quantize: str = _lossy(28, "quantize", OneOf("form of arithmetic", "off", "int8"),
        "[Compute in 8 bits](precision.md). It needs `--calibration`, and an `.onnx` output or "
        "`--target cpu --onednn`.")
    calibration: Path | Mapping[str, Any] | None = _lossy(29, "calibration", SampleSource(),
        "[Samples](precision.md#samples) on which to choose ranges and measure the error: an "
        "`.npz` file or a folder of them. It implies `--freeze`.")
    max_error: float | None = _lossy(33, "max_error", Fraction(),
        "The [budget](precision.md#the-error-budget) for each output's relative error in 8 or 16 "
        f"bits. Default: {DEFAULT_MAX_ERROR} for int8, else none.")
    precision_classes: Mapping[str, str] = _lossy(22, "precision_class",
        Pairs("OP=CLASS", check=lambda c: check_choice("precision class", c, _PRECISION_CLASSES)),
        "Move an op to another [class of mixed precision](precision.md#classes): "
        f"{', '.join(_PRECISION_CLASSES)}.")
    to_float32: bool = _lossy(23, "to_float32", OnOff(),
        "Turn float16 and bfloat16 into float32.")

    shards: Mapping[str, int] = _parallel(30, "shard", AxisPairs(),
        "[Shard a tensor](parallel.md#sharding-by-annotation) across the replicas. "
        "The name may hold `*`.")
    shard_optimizer: bool = _parallel(31, "shard_optimizer", OnOff(),
        "Shard the optimizer's state and its updates. The weights stay mirrored.")
    bucket_size: int = _parallel(32, "bucket_size", ByteSize("16MiB"),
        "The size up to which [all-reduces are fused](parallel.md#buckets).")
    # fmt: on

    files: Mapping[str, Path] = field(default_factory=dict, compare=False)
    """The files that the run reads besides the model, by role. No output may overlap them."""

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            option.form.check(name, getattr(self, name))
        if self.exact and self.store_weights != "unchanged":
            raise InputError("--exact cannot hold with --store-weights, which rounds them")
        if self.onednn and self.target != "cpu":
            raise InputError(f"--onednn is for --target cpu, but the target is {self.target}")
        if not 1 <= self.replicas <= _MAX_REPLICAS:
            raise InputError(
                f"set auto_parallel.num_replicas to the number of devices, 1 to {_MAX_REPLICAS}: "
                f"it is {self.replicas}"
            )
        if self.exact and self.replicas > 1:
            raise InputError("--exact cannot hold for replicas, which add in another order")
        if self.hardware is not None:
            kind = self.device.kind
            if self.target not in ("portable", "onnx", kind):
                raise InputError(f"the hardware is a {kind}, but the target is {self.target}")
        self._check_precision()
        if self.is_for_onnx:
            if self.replicas > 1 or self.xla != "off":
                raise InputError("ONNX has no form for replicas, or for --xla")
            # An engine checks its inputs against the shapes that the file states.
            vars(self).update(freeze=True, trust_shapes=True)

    def _check_precision(self) -> None:
        if self.calibration is not None:
            if self.replicas > 1:
                raise InputError("--calibration is for serving on one device, not for replicas")
            vars(self).update(freeze=True)  # Ranges and errors hold only for these weights.
        elif self.quantize != "off" or self.max_error is not None:
            flag = "--max-error" if self.quantize == "off" else "--quantize"
            raise InputError(f"{flag} needs --calibration, with samples of the model's inputs")
        if self.quantize != "off" and (self.exact or self.xla != "off"):
            raise InputError("--quantize cannot hold with --exact, or with --xla")

    @property
    def error_budget(self) -> float | None:
        """The most error that an output may have on the samples."""
        return self.max_error or (None if self.quantize == "off" else DEFAULT_MAX_ERROR)

    @property
    def is_for_onnx(self) -> bool:
        """Whether the result is to be lowered to ONNX."""
        return self.target == "onnx"

    def renamed(self, name: str) -> str:
        """Spells an input or an output, given by its key or its tensor, as the result does."""
        node, colon, port = name.partition(":")
        return self.renames.get(name) or self.renames.get(node, node) + colon + port

    def configured(self, name: str, value: int) -> Options:
        """Returns a copy with one field of the `RewriterConfig` set."""
        setattr(config := copy.deepcopy(self.config), name, value)
        return replace(self, config=config)

    def for_onnx(self) -> Options:
        """Returns a copy for an output in that format."""
        if self.target not in ("portable", "onnx"):
            raise InputError(f"an .onnx file has the target onnx, but the target is {self.target}")
        return replace(self, target="onnx")

    def using(self, **sources: object) -> Options:
        """Returns a copy with more `files`, ignoring any source that is no path to one."""
        found = {
            f"the {role.replace('_', ' ')}": Path(source).resolve()
            for role, source in sources.items()
            if isinstance(source, str | os.PathLike) and os.path.exists(source)  # noqa: PTH110
        }
        return replace(self, files={**self.files, **found})

    @property
    def splits_batch(self) -> bool:
        """Whether the replicas share the batch, and not just the tensors that `shards` names."""
        return self.config.auto_parallel.enable or not self.shards

    @property
    def replicas(self) -> int:
        """The number of devices that the result is for."""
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


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in fields(Options) if f.metadata}
"""Every option but the config, by its keyword argument."""
