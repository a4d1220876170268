"""Splits the arguments of a TensorFlow callable into arrays, and what decides its trace."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from graphwright.executors.xla.arrays import is_known
from graphwright.executors.xla.interop.interface import require_shape


def declared_inputs(source: Any) -> inspect.BoundArguments | None:
    """Find the specs and constants that a function takes, if it takes no others."""
    restored = list(getattr(source, "concrete_functions", ()))
    if getattr(source, "input_signature", None) is not None:
        source = source.get_concrete_function()
    elif len(restored) == 1:
        source = restored[0]
    if not isinstance(source, tf.types.experimental.ConcreteFunction):
        return None
    with contextlib.suppress(TypeError):
        args, kwargs = source.structured_input_signature
        declared: inspect.BoundArguments = source.function_type.bind(*args, **kwargs)
        return declared
    return None


class _Constant(NamedTuple):
    """A leaf that stays a Python object. Its type tells True from 1."""

    kind: type
    value: Any


class Arguments(NamedTuple):
    """The arguments of a call, with a spec in the place of each array. It is a trace's key."""

    structure: Any
    leaves: tuple[Any, ...]

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any], declared: inspect.BoundArguments | None
    ) -> tuple[Arguments, list[Any]]:
        """Split the arguments, and return their arrays too."""
        if declared and not declared.args and len(args) == 1:  # A signature takes keywords only.
            if isinstance(args[0], Mapping):
                args, kwargs = [], {**args[0], **kwargs}
            elif len(declared.kwargs) == 1:
                args, kwargs = [], {**dict.fromkeys(declared.kwargs, args[0]), **kwargs}
        given, structure = jax.tree.flatten_with_path((tuple(args), dict(kwargs)))
        stated = _by_path(declared)
        leaves, arrays = [], []
        for path, x in given:
            spec = stated.get(jax.tree_util.keystr(path))
            is_keyword = len(path) == 2 and path[0].idx == 1
            if not (
                isinstance(spec, tf.TensorSpec) or _is_array(x, is_keyword or spec is not None)
            ):
                leaves.append(_Constant(type(x), x))
                continue
            x = (
                x
                if isinstance(x, jax.Array | jax.ShapeDtypeStruct | tf.TensorSpec)
                else np.asarray(x)
            )
            leaves.append(_spec(x, spec))
            arrays.append(x)
        return cls(structure, tuple(leaves)), arrays

    @property
    def specs(self) -> list[Any]:
        """The type of each array."""
        return [x for x in self.leaves if not isinstance(x, _Constant)]

    def converted(self, arrays: Sequence[Any]) -> list[Any]:
        """Give each known array the type of its spec."""
        pairs = zip(arrays, self.specs, strict=True)
        return [np.asarray(x, spec.dtype.as_numpy_dtype) if is_known(x) else x for x, spec in pairs]

    def holding(self, tensors: Sequence[Any]) -> Any:
        """Make the positional and the keyword arguments, with these in the places of the arrays."""
        supply = iter(tensors)
        leaves = (x.value if isinstance(x, _Constant) else next(supply) for x in self.leaves)
        return self.structure.unflatten(leaves)


def _by_path(declared: inspect.BoundArguments | None) -> dict[str, Any]:
    """Index the declared leaves, whether a call gives their argument by position or by name."""
    both = (declared.args, {**declared.arguments, **declared.kwargs}) if declared else ()
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(both)}


def _is_array(x: Any, keeps_numbers: bool) -> bool:
    if type(x) in (int, float, complex):
        return not keeps_numbers
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, type)


def _spec(x: Any, declared: Any) -> Any:
    """An array has the declared type, or else the one that JAX would give it under `jit`."""
    if isinstance(x, tf.TensorSpec):
        return x
    shape = [size if isinstance(size, int) else None for size in x.shape]
    if isinstance(declared, tf.TensorSpec):
        require_shape(
            declared.name or "an argument",
            x,
            None if declared.shape.rank is None else tuple(declared.shape),
        )
        return tf.TensorSpec(shape, declared.dtype)
    is_text = np.dtype(x.dtype).kind in "OSU"
    return tf.TensorSpec(shape, tf.string if is_text else jax.dtypes.canonicalize_dtype(x.dtype))
