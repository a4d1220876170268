"""Carries values into and out of XLA's branches, loops and callbacks, which take only arrays.

A template is a value in which a `Slot` stands for each array that has to be carried. The rest,
such as a handle or a shape that all branches agree on, stays known at trace time. Like JAX's
pytrees, values may nest in lists, tuples, dicts and `Composite`s.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla import sizes
from graphwright.executors.xla.arrays import abstract, is_static
from graphwright.executors.xla.values import Composite, Handle, NeedsValueError, Operand, Traced


@dataclass(frozen=True)
class Slot:
    """The type of an array that is carried."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    varying: frozenset[Any] = frozenset()
    """Under `shard_map`, the axes of the mesh along which the array differs."""
    items: tuple[Any, ...] | None = None
    """Its elements, if they are symbolic sizes."""

    def fit(self, x: Operand) -> Traced:
        """Convert a value to this type. None, for a part that does not exist yet, gives zeros."""
        x = jnp.zeros(self.shape, self.dtype) if x is None else jnp.asarray(x)
        lacking = tuple(sorted(self.varying - _varying(x), key=str))
        return jax.lax.pcast(x, lacking, to="varying") if lacking else x


def _varying(x: Traced) -> frozenset[Any]:
    aval = getattr(x, "aval", None)
    manual = getattr(aval, "manual_axis_type", None)
    return frozenset(manual.varying if manual is not None else getattr(aval, "vma", ()))


_NESTED = Composite, list, tuple, dict


def _parts(value: Operand) -> Iterable[Operand]:
    if isinstance(value, dict):
        return value.values()
    return value.parts if isinstance(value, Composite) else value or ()


def _with_parts(value: Operand, parts: Iterable[Operand]) -> Operand:
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    return replace(value, parts=tuple(parts)) if isinstance(value, Composite) else list(parts)


def leaves(value: Operand) -> Iterator[Operand]:
    """Flatten a nested value."""
    if isinstance(value, _NESTED):
        for part in _parts(value):
            yield from leaves(part)
    else:
        yield value


def mapped(function: Callable[[Operand], Operand], value: Operand) -> Operand:
    """Apply a function to each leaf of a nested value."""
    if isinstance(value, _NESTED):
        return _with_parts(value, [mapped(function, part) for part in _parts(value)])
    return function(value)


def _slot(x: Operand) -> Slot:
    if isinstance(x, Slot):
        return x
    if isinstance(x, Handle) or x.dtype == object:
        raise NeedsValueError(why="a string or a resource depends on a branch or a loop")
    items = sizes.elements(x)
    return Slot(x.shape, x.dtype, _varying(x), None if items is None else tuple(items.flat))


def _slot_if_traced(x: Operand) -> Operand:
    return _slot(x) if isinstance(x, jax.Array) else x


def template_of(value: Operand, outer: Collection[int] = ()) -> Operand:
    """Replace each traced array by a slot, unless its id is in `outer`."""
    return mapped(lambda x: x if id(x) in outer else _slot_if_traced(x), value)


def varying_axes(value: Operand) -> frozenset[Any]:
    """Under `shard_map`, find the axes of the mesh along which any part of a value differs."""
    return frozenset().union(*map(_varying, leaves(value)))


def varying_along(axes: frozenset[Any], value: Operand) -> Operand:
    """Let the traced arrays and the slots of a value differ along these axes of the mesh too."""

    def widened(x: Operand) -> Operand:
        if isinstance(x, jax.core.Tracer) and not axes <= _varying(x):
            return filled(slot := widened(_slot(x)), [slot.fit(x)])
        return replace(x, varying=x.varying | axes) if isinstance(x, Slot) else x

    return mapped(widened, value)


def _same(a: Operand, b: Operand) -> bool:
    if a is not b and is_static(a) and is_static(b):
        if a.dtype == object:
            return bool(np.array_equal(a, b))
        return bool(a.shape == b.shape and a.tobytes() == b.tobytes())
    return a is b or (isinstance(a, Handle | Slot) and type(a) is type(b) and a == b)


def alike(a: Operand, b: Operand) -> bool:
    """Whether two templates are equal."""
    return all(itertools.starmap(_same, itertools.zip_longest(leaves(a), leaves(b))))


def _settings(value: Composite) -> dict[str, Any]:
    """Return what cannot differ between the values that fill one template."""
    return {field.name: getattr(value, field.name) for field in fields(value)[1:] if field.compare}


def joined(a: Operand, b: Operand) -> Operand:
    """Make the template that both values fit."""
    if _same(a, b):
        return a
    if a is None or b is None:
        return mapped(_slot_if_traced, b if a is None else a)
    is_composite = isinstance(a, Composite) or isinstance(b, Composite)
    if is_composite and (type(a) is not type(b) or _settings(a) != _settings(b)):
        raise NeedsValueError(why="the kind of a value depends on a branch or a loop")
    if isinstance(a, _NESTED):
        pairs = itertools.zip_longest(_parts(a), _parts(b))
        return _with_parts(a, itertools.starmap(joined, pairs))
    a, b = _slot(a), _slot(b)
    if a.shape != b.shape:
        raise NeedsValueError(why=f"a shape is {a.shape} or {b.shape}, by the branch or iteration")
    return replace(a, varying=a.varying | b.varying, items=a.items if a.items == b.items else None)


def carried(template: Operand, value: Operand) -> list[Traced]:
    """List the arrays of `value` that fill the template's slots."""
    if isinstance(template, _NESTED):
        pairs = itertools.zip_longest(_parts(template), _parts(value))
        return [x for pair in pairs for x in carried(*pair)]
    return [template.fit(value)] if isinstance(template, Slot) else []


def filled(template: Operand, arrays: Iterable[Traced]) -> Operand:
    """Put the arrays into the template's slots."""
    supply = iter(arrays)

    def fill(x: Operand) -> Operand:
        if not isinstance(x, Slot):
            return x
        return next(supply) if x.items is None else sizes.holding(next(supply), x.items)

    return mapped(fill, template)


def eval_template(function: Callable[[Operand], Operand], template: Operand) -> Operand:
    """Find the template of a function's result by abstract evaluation."""
    slots = [x for x in leaves(template) if isinstance(x, Slot)]
    outer = set(map(id, leaves(template)))
    found = []

    def attempt(*arrays: Traced) -> None:
        argument = filled(template, map(Slot.fit, slots, arrays))
        found.append(template_of(function(argument), outer))

    jax.eval_shape(attempt, *map(abstract, slots))
    return found[0]
