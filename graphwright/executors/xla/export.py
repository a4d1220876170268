"""Exports a step as StableHLO, for a platform that need not be present."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from graphwright.errors import InputError
from graphwright.executors.placement import cluster_size
from graphwright.executors.program import Program
from graphwright.executors.xla.arrays import enable_64_bit, has_xla_type
from graphwright.executors.xla.function import pure_step
from graphwright.executors.xla.step import Inputs
from graphwright.executors.xla.tracing import TraceOptions
from graphwright.executors.xla.values import ENTROPY, REPLICAS, START, NeedsValueError, Operand


def stablehlo(
    program: Program, shapes: Mapping[str, tuple[int, ...]], fetches: Sequence[str], platform: str
) -> tuple[str, list[str]]:
    """Return the module, and the names of the state that follows its feeds and its fetches.

    Variables that it only reads become constants.
    """
    count = cluster_size(program.module)
    mesh = AbstractMesh((count,), (REPLICAS,)) if count > 1 else None
    options = TraceOptions(checks_operands=False, keeps_effects=False, mesh=mesh)
    step, fixed = pure_step(program, program.subgraph(shapes, fetches), options)
    for value in (*step.schedule.parameters, *step.schedule.results):
        if not has_xla_type(value.dtype):
            raise InputError(f"{value!r} is a {value.dtype}, which StableHLO does not have")
    fixed |= dict.fromkeys(step.counters, START) | {ENTROPY: np.zeros(4, np.uint32)}

    def run(feeds: list[Operand], state: dict[str, Operand]) -> Any:
        results, changes = step.evaluate(Inputs(feeds, fixed | state, {}))
        return list(map(jnp.asarray, results)), {k: jnp.asarray(x) for k, x in changes.items()}

    everywhere = NamedSharding(mesh, PartitionSpec()) if mesh else None
    pairs = zip(shapes.values(), step.schedule.parameters, strict=True)
    feeds = [
        jax.ShapeDtypeStruct(shape, value.dtype.numpy, sharding=everywhere)
        for shape, value in pairs
    ]
    try:
        with enable_64_bit():
            has_state = step.counters or step.variables
            state = jax.eval_shape(run, feeds, {})[1] if has_state else {}
            jitted = jax.jit(run, keep_unused=True)
            exported = jax.export.export(jitted, platforms=[platform])(feeds, state)
    except NeedsValueError as error:
        raise InputError(error.explain("cannot be compiled")) from None
    return exported.mlir_module(), sorted(state)
