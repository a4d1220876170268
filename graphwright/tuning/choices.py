"""The settings that are worth trying, the most promising first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from graphwright.optimizer.outcome import Report
from graphwright.options import Options
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

_DOUBTFUL_RULES = {
    "merging": ("merge_sibling_layers", "merge_lookups", "merge_chains"),
    "fusion": ("fuse_layer", "fuse_batch_norm"),
    "staggered rows": ("stagger_rows",),
    "block kernels": ("lstm_as_block", "cell_as_block"),
    "hoisted projections": ("hoist_projection",),
    "tanh and erf forms": ("swish_by_tanh", "cheaper_gelu"),
    "padding in convolutions": ("pad_into_convolution",),
}


class Alternative(NamedTuple):
    """A named change to the options."""

    name: str
    apply: Callable[[Options], Options]


def _configured(**fields: int) -> Callable[[Options], Options]:
    def apply(options: Options) -> Options:
        config = RewriterConfig()
        config.CopyFrom(options.config)
        for name, value in fields.items():
            setattr(config, name, value)
        return dataclasses.replace(options, config=config)

    return apply


def _without(rules: tuple[str, ...]) -> Callable[[Options], Options]:
    return lambda options: dataclasses.replace(
        options, disabled_rules=(*options.disabled_rules, *rules)
    )


def _compiled(scope: str) -> Callable[[Options], Options]:
    return lambda options: dataclasses.replace(options, xla=scope)


def choices(options: Options, executor: str, best: Callable[[], Report]) -> Iterator[Alternative]:
    """Yield the choices. `best` reports on the fastest graph so far, whose rules decide them."""
    if executor == "tensorflow" and options.xla == "off" and not options.exact:
        yield Alternative("XLA for the whole graph", _compiled("graph"))
        yield Alternative("XLA between the layers", _compiled("regions"))
    for name, rules in _DOUBTFUL_RULES.items():
        if fired := tuple(rule for entry in best().passes for rule in rules if rule in entry.rules):
            yield Alternative(f"no {name}", _without(fired))
    if any(entry.name == "layout" and entry.rules for entry in best().passes):
        yield Alternative("the original layout", _configured(layout_optimizer=RewriterConfig.OFF))
    if options.onednn and not options.config.cpu_layout_conversion:
        yield Alternative(
            "channels first", _configured(cpu_layout_conversion=RewriterConfig.NHWC_TO_NCHW)
        )
