"""What tuning may try: only choices that win on some machines and lose on others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from graphwright.config.options import DEFAULT_MAX_ERROR, Options
from graphwright.config.target import Target
from graphwright.protos.rewriter_config_pb2 import RewriterConfig


class TuningChoice(NamedTuple):
    """Other options for the same model."""

    name: str
    options: Options


def precisions(options: Options) -> Iterator[TuningChoice]:
    """Yield the precisions that the target has kernels for, the most promising first."""
    options = dataclasses.replace(options, max_error=options.max_error or DEFAULT_MAX_ERROR)
    device = options.device.kind if options.is_for_onnx else Target.of(options).likely_device
    if device == "cpu" and not options.exact and options.xla == "off":
        kernels = {} if options.is_for_onnx else {"target": "cpu", "onednn": True}
        yield TuningChoice("int8", dataclasses.replace(options, quantize="int8", **kernels))  # type: ignore[arg-type]
    if device == "gpu":
        yield TuningChoice("float16", options.configured("auto_mixed_precision", RewriterConfig.ON))
    if not options.is_for_onnx:
        toggle = "auto_mixed_precision_onednn_bfloat16"
        yield TuningChoice("bfloat16", options.configured(toggle, RewriterConfig.ON))


def forms(options: Options, executor: str) -> Iterator[TuningChoice]:
    """Yield other ways to compute the same results."""
    if options.quantize != "off" or options.exact:
        return
    if options.is_for_onnx and not options.config.layout_optimizer:
        winograd = options.configured("layout_optimizer", RewriterConfig.AGGRESSIVE)
        yield TuningChoice("Winograd's form", winograd)
    if not options.is_for_onnx and executor == "tensorflow" and options.xla == "off":
        yield TuningChoice("XLA for the whole graph", dataclasses.replace(options, xla="graph"))
