"""Calls from compiled code back to the host, for effects and for ops that have no lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from graphwright.executors.xla import derivatives, sizes, staging, x64
from graphwright.executors.xla.arrays import abstract, is_known, is_static
from graphwright.executors.xla.table import Site
from graphwright.executors.xla.values import LazyString, NeedsValueError, Operand, Traced
from graphwright.ir import Array, Effect, Shape, Tensor, TensorType, dtypes, shapes
from graphwright.ops.families import Indexing
from graphwright.ops.generators import Range
from graphwright.ops.runtime import TableRead
from graphwright.ops.state import VariableGather
from graphwright.support.errors import RunError

if TYPE_CHECKING:
    pass


def _send(at: Site, operands: Sequence[Operand]) -> tuple[list[Traced], Callable[..., Operand]]:
    """Pack operands for a callback, behind whether the node is active, and say how to unpack them.

    JAX would narrow 64-bit ones, so those go as words. A callback must not hold on to tracers.
    """
    template = staging.template_of(whole := (at.trace.is_active(), *operands))
    arrays = staging.carried(template, staging.mapped(derivatives.constant, whole))
    types = [x.dtype for x in arrays]

    def unpack(words: Sequence[Any]) -> Operand:
        return staging.filled(template, map(x64.from_words, map(np.array, words), types))

    return list(map(x64.as_words, arrays)), unpack


def observe(at: Site, action: Callable[..., None], operands: Sequence[Operand]) -> None:
    """Have `action` called with the operands' values whenever the node runs."""
    host, (sent, unpack) = at.trace.context.host, _send(at, operands)

    def callback(*arrays: Any) -> None:
        is_active, *values = unpack(arrays)
        if is_active:
            action(*map(host.force, values))

    jax.debug.callback(callback, *sent, ordered=at.trace.context.options.orders_effects)


def on_host(at: Site, operands: Sequence[Operand]) -> list[Operand]:
    """Run a node on the host: now if its operands are known, else lazily or by a callback."""
    context, node = at.trace.context, at.node
    is_pure = node.op.effect is Effect.NONE or isinstance(node.op, TableRead | VariableGather)
    traced = [x for x in staging.leaves(operands) if isinstance(x, jax.Array) and not is_known(x)]
    if is_pure and not traced:
        try:
            return context.host.compute(node, operands)
        except RunError as error:
            raise ValueError(str(error.__cause__ or error)) from None
    results = [LazyString(tuple(operands), node, value.index) for value in node.outputs]
    ports = [value.index for value in node.outputs if value.dtype is not dtypes.STRING]
    if is_pure and not ports:
        return results
    if not context.options.calls_back:
        raise NeedsValueError(*traced, why="it runs on the host, but needs computed values")
    if any(sizes.are_symbolic(x.shape) for x in traced):
        raise ValueError("it has no lowering to JAX, and the host takes no symbolic sizes")
    arrays = dict(zip(ports, _call_back(at, operands, ports, is_pure), strict=True))
    return [arrays.get(port, text) for port, text in enumerate(results)]


def _call_back(
    at: Site, operands: Sequence[Operand], ports: list[int], is_pure: bool
) -> list[Traced]:
    host, node = at.trace.context.host, at.node
    every = _declared(at) or _inferred(at, operands) or _sampled(at, operands, is_pure)
    slots = [every[port] for port in ports]
    (sent, unpack), prefix = _send(at, operands), at.trace.describe(node, "")

    def callback(*arrays: Any) -> list[Array]:
        is_active, *values = unpack(arrays)
        results = [np.zeros(slot.shape, slot.dtype) for slot in slots]
        if is_active:
            computed = host.compute(node, values)
            results = [computed[port] for port in ports]
        for port, x, slot in zip(ports, results, slots, strict=True):
            if (x.shape, x.dtype) != (slot.shape, slot.dtype):
                raise RunError(
                    f"{prefix}output {port} is {x.dtype}{list(x.shape)}, but "
                    f"{slot.dtype}{list(slot.shape)} was declared or inferred"
                )
        return [x64.as_words(x.copy()) for x in results]

    packed = [abstract(x64.as_words(np.empty(slot.shape, slot.dtype))) for slot in slots]
    if is_pure:
        arrays = jax.pure_callback(callback, packed, *sent, vmap_method="sequential")
    else:
        is_ordered = at.trace.context.options.orders_effects
        arrays = io_callback(callback, packed, *sent, ordered=is_ordered)
    results = [x64.from_words(x, slot.dtype) for x, slot in zip(arrays, slots, strict=True)]
    reason = f"{prefix}it runs on the host, so it has no gradient"
    return derivatives.without_derivative(reason, results, operands)


def _declared(at: Site) -> list[staging.Slot] | None:
    declared = at.trace.context.options.host_results.get(at.node.name)
    if declared is None:
        return None
    each = declared if isinstance(declared, list | tuple) else [declared]
    if len(each) < len(at.node.outputs):
        raise ValueError(f"it has {len(at.node.outputs)} outputs, but {len(each)} are declared")
    return [staging.Slot(tuple(x.shape), np.dtype(x.dtype)) for x in each]


def _inferred(at: Site, operands: Sequence[Operand]) -> list[staging.Slot] | None:
    types = [
        Tensor.of(x).type if is_static(x) else TensorType(value.dtype, getattr(x, "shape", None))
        for x, value in zip(operands, at.node.inputs, strict=True)
    ]
    inferred = at.op.infer(*types)
    each = [inferred] if isinstance(inferred, TensorType) else inferred or []
    return _of_sizes(at, [item.shape for item in each])


def _of_sizes(at: Site, stated: Sequence[Shape | None]) -> list[staging.Slot] | None:
    pairs = zip(map(shapes.all_ints, stated), at.op.output_dtypes, strict=False)
    slots = [staging.Slot(size, dtype.numpy) for size, dtype in pairs if size is not None]
    return slots if len(slots) == len(stated) else None


def _sampled(at: Site, operands: Sequence[Operand], is_pure: bool) -> list[staging.Slot]:
    """Without a shape rule, a run on made-up operands shows the shapes. Each call checks them."""
    if not at.node.outputs:
        return []
    if is_pure and not (at.op.has_dynamic_size or isinstance(at.op, Indexing | Range)):
        template = staging.template_of(operands)
        slots = [x for x in staging.leaves(template) if isinstance(x, staging.Slot)]
        try:
            sample = staging.filled(template, map(_benign_operand, slots))
            results = at.trace.context.host.compute(at.node, sample)
            return [staging.Slot(x.shape, x.dtype) for x in results]
        except (RunError, ValueError):
            pass
    live = at.trace.context.options.live
    if live and (stated := _of_sizes(at, live.result_shapes(at.node))):
        return stated
    raise NeedsValueError(why="the shapes of its results are not known: give `host_results`")


def _benign_operand(slot: staging.Slot) -> Array:
    """Zeros are valid indices, and an identity matrix can be inverted and factored."""
    if len(slot.shape) < 2 or not jnp.issubdtype(slot.dtype, jnp.inexact):
        return np.zeros(slot.shape, slot.dtype)
    return np.broadcast_to(np.eye(slot.shape[-2], slot.shape[-1], dtype=slot.dtype), slot.shape)
