"""One row for each field of `Options` but the config. Flags and messages are made from these."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from graphwright.hardware import PRESETS
from graphwright.options import TARGETS, WEIGHT_FORMS, XLA_SCOPES
from graphwright.settings import notation


class Form(enum.Enum):
    SWITCH = enum.auto()
    CHOICE = enum.auto()
    SIZE = enum.auto()
    NAMES = enum.auto()
    PAIRS = enum.auto()
    HARDWARE = enum.auto()


SWITCH, CHOICE, SIZE, NAMES, PAIRS, HARDWARE = Form


class Setting(NamedTuple):
    name: str
    """In `Options` and as a keyword argument."""
    field: str
    """In the Options message. The flag has dashes for its underscores."""
    form: Form
    help: str
    metavar: str = ""
    choices: tuple[str, ...] = ()
    parse_pair: Callable[[str], tuple[str, Any]] = notation.pair

    @property
    def flag(self) -> str:
        return "--" + self.field.replace("_", "-")


# fmt: off
GROUPS = {
    "Inputs and outputs": (
        Setting("fetches", "fetch", NAMES,
                "An output to keep. Default: the signatures, else every node that nothing uses."),
        Setting("feeds", "feed", NAMES, "An input; the graph is cut there."),
        Setting("shapes", "shape", PAIRS, "A feed's shape.", "NAME=1,?,3",
                parse_pair=notation.shape),
        Setting("trust_shapes", "trust_shapes", SWITCH, "Declared placeholder shapes always hold."),
    ),
    "Freezing and surgery": (
        Setting("freeze", "freeze", SWITCH,
                "Turn variables into constants, and drop all that only training needs."),
        Setting("signatures", "signature", NAMES, "A signature to keep. Default: all.", "KEY"),
        Setting("tags", "tags", NAMES, "The graph to keep, of a SavedModel with several.", "A,B"),
        Setting("bindings", "bind", PAIRS, "Fix a placeholder, as in is_training=false.",
                "NAME=VALUE"),
        Setting("renames", "rename", PAIRS, "Rename an input or an output.", "OLD=NEW"),
        Setting("clear_devices", "clear_devices", SWITCH, "Remove the device of every node."),
        Setting("devices", "replace_device", PAIRS,
                "Move the nodes of one device to another. * stands for all nodes.", "OLD=NEW"),
        Setting("store_weights", "store_weights", CHOICE,
                "Round the weights for a smaller file. The graph still computes in float32.",
                choices=WEIGHT_FORMS),
    ),
    "Rules": (
        Setting("exact", "exact", SWITCH, "Apply only rules that keep every bit."),
        Setting("fold_limit", "fold_limit", SIZE,
                "Fold no constant this large, unless as much is freed. Default: 100KiB."),
        Setting("disabled_rules", "disable_rule", NAMES, "A rule not to apply."),
        Setting("inference_only", "inference_only", SWITCH,
                "Nobody will take gradients of the result."),
    ),
    "Device": (
        Setting("target", "target", CHOICE, "Where the result will run. Default: portable.",
                choices=TARGETS),
        Setting("hardware", "hardware", HARDWARE,
                f"A file that describes the device, or one of {', '.join(PRESETS)}.", "NAME|FILE"),
        Setting("memory_limit", "memory_limit", SIZE, "The peak that the memory pass aims for."),
        Setting("precision_classes", "precision_class", PAIRS,
                "Put an op in another class of mixed precision: allow, infer, clear or deny.",
                "OP=CLASS"),
        Setting("to_float32", "to_float32", SWITCH, "Turn float16 and bfloat16 into float32."),
        Setting("onednn", "onednn", SWITCH,
                "Use fused kernels that fail unless TF_ENABLE_ONEDNN_OPTS is 1."),
        Setting("xla", "xla", CHOICE,
                "Have TensorFlow compile the graph, or its regions between layers. Default: off.",
                choices=XLA_SCOPES),
    ),
    "Many devices (auto_parallel.num_replicas says how many)": (
        Setting("shards", "shard", PAIRS,
                "Split a weight or another tensor among the replicas. The name may hold *.",
                "NAME=AXIS", parse_pair=notation.axis),
        Setting("shard_optimizer", "shard_optimizer", SWITCH,
                "Split the trained variables, their optimizer's state and their updates."),
        Setting("bucket_size", "bucket_size", SIZE,
                "Up to which size all-reduces are merged. Default: 16MiB."),
    ),
}
# fmt: on
SETTINGS = {setting.name: setting for group in GROUPS.values() for setting in group}
