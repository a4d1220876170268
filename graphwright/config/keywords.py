"""Generated from the fields of `Options` by `make protos`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict


class Arguments(TypedDict, total=False):
    """The options as keyword arguments, for editors and type checkers."""

    fetches: Iterable[str]
    feeds: Iterable[str]
    shapes: Mapping[str, Sequence[int | None]]
    trust_shapes: bool
    freeze: bool
    signatures: Iterable[str]
    tags: Iterable[str]
    bindings: Mapping[str, Any]
    renames: Mapping[str, str]
    clear_devices: bool
    devices: Mapping[str, str]
    constant_budget: int | str
    store_weights: str
    exact: bool
    fold_limit: int | str
    disabled_rules: Iterable[str]
    inference_only: bool
    target: str
    opset: int
    hardware: str | os.PathLike[str] | Mapping[str, Any]
    memory_limit: int | str
    onednn: bool
    xla: str
    quantize: str
    calibration: str | os.PathLike[str] | Mapping[str, Any]
    max_error: float
    precision_classes: Mapping[str, str]
    to_float32: bool
    shards: Mapping[str, int]
    shard_optimizer: bool
    bucket_size: int | str
