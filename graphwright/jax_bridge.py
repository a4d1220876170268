"""Calls a TensorFlow model as a JAX function."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from graphwright import executors
from graphwright.executors.program import Program
from graphwright.formats import loading
from graphwright.option_forms import names

if TYPE_CHECKING:
    from graphwright.executors.xla.function import JaxFunction


def to_jax(
    source: Any,
    feeds: Iterable[str],
    fetches: Iterable[str],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    tags: Iterable[str] = (),
    initializers: Iterable[str] = (),
    ordered: bool = False,
    check_indices: bool = True,
    host: str = "numpy",
    host_results: Mapping[str, Any] | None = None,
) -> JaxFunction:
    """Make a function of the feeds that returns a tuple of the fetches. See docs/jax.md.

    With `ordered`, prints and assertions keep their order. An op with no lowering runs on the
    executor `host`; `host_results` gives the `jax.ShapeDtypeStruct`s of such a node, by its name.
    Without `check_indices`, a bad index or divisor is not an error, as on TensorFlow's GPU.
    """
    for executor in ("xla", host):
        executors.require(executor)
    model = loading.load(source).with_checkpoint(checkpoint)
    program = Program.of(model, names(tags, "tags"), names(initializers, "initializers"))
    subgraph = program.subgraph(names(feeds, "feeds"), names(fetches, "fetches"))
    from graphwright.executors.xla.function import JaxFunction
    from graphwright.executors.xla.tracing import TraceOptions

    options = TraceOptions(
        check_indices,
        orders_effects=ordered,
        calls_back=True,
        host_results=host_results or {},
        gradients=program.custom_gradients,
    )
    return JaxFunction(program, subgraph, options, host)
