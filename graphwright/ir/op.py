"""An op together with its attributes. The families in graphwright.ops subclass `Op`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from graphwright.ir.attributes import Attrs, FunctionRef
from graphwright.ir.dtypes import DType
from graphwright.ir.shapes import TensorType
from graphwright.ir.tensor import Array

Inferred: TypeAlias = TensorType | list[TensorType] | None
Computed: TypeAlias = Array | list[Array]


class Effect(enum.IntEnum):
    """What running an op does besides computing its outputs."""

    NONE = 0
    SOURCE = 1
    """Stands for something outside the graph (a feed, a variable); running it does nothing."""
    READS = 2
    """Reads state, so its order matters, but it may go if nothing uses its result."""
    WRITES = 3
    """Changes state, draws random numbers, can be seen from outside, or is unknown."""
    FLOW = 4
    """Switch, Merge and the ops that open and close loop frames."""


class Unsupported(Exception):
    """A kernel cannot promise TensorFlow's result for these operands."""


@dataclass(frozen=True, slots=True)
class Argument:
    """One named input or output, which may stand for a list of tensors."""

    name: str
    dtype: DType | None = None
    type_attr: str = ""
    number_attr: str = ""
    type_list_attr: str = ""
    is_ref: bool = False

    def count(self, attrs: Attrs) -> int:
        if self.type_list_attr:
            return len(attrs[self.type_list_attr])
        return attrs[self.number_attr] if self.number_attr else 1

    def dtypes(self, attrs: Attrs) -> tuple[DType, ...]:
        if self.type_list_attr:
            found = tuple(attrs[self.type_list_attr])
        else:
            found = (self.dtype or attrs[self.type_attr],) * self.count(attrs)
        return tuple(dtype.ref for dtype in found) if self.is_ref else found


@dataclass(frozen=True, slots=True)
class Signature:
    """An OpDef."""

    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    attr_kinds: dict[str, str]
    defaults: dict[str, Any]
    allowed: dict[str, tuple[Any, ...]]
    minimums: dict[str, int]
    """Of an integer's value, or of a list's length."""
    is_stateful: bool


class Bodies(Protocol):
    """How an op that holds functions learns about them."""

    def result_types(
        self, function: FunctionRef, arguments: Sequence[TensorType]
    ) -> list[TensorType] | None: ...


class Op:
    """Immutable, and shared by all nodes that have the same op and attributes.

    A subclass lists the attributes that it reads as annotated fields; they are filled from the
    node or from the op's defaults. Plain `Op` serves every op of which only the signature is known.
    """

    fields: ClassVar[tuple[str, ...]] = ()

    declared_effect: ClassVar[Effect | None] = None
    """Overrides the registry's statefulness."""
    exact: bool = True
    """`compute` gives TensorFlow's bits. Otherwise it may differ by rounding."""
    moves_data: ClassVar[bool] = False
    """Every output element is an input element or a filler: no arithmetic is done."""
    elementwise: bool = False
    """One output, each element of which depends on the broadcast inputs at that position only."""
    commutative: bool = False
    """Swapping the two operands keeps every bit, for real and integer types."""
    bounded: ClassVar[bool] = False
    """`infer` may not know the output's size, but `compute` is safe to call: the output is at most
    a small multiple of the inputs, or the kernel refuses."""

    def __init_subclass__(cls) -> None:
        own = [k for k, kind in cls.__annotations__.items() if "ClassVar" not in str(kind)]
        inherited = (name for base in cls.__bases__ for name in getattr(base, "fields", ()))
        cls.fields = tuple(dict.fromkeys((*inherited, *own)))

    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        self.name = name
        """What rules and analyses match. A node that bears a known one fits its signature."""
        self.written_name = name
        """As the file has it. It differs from `name` only for a `Misfit`."""
        self.attrs = attrs
        """As written in the graph, without defaults."""
        self.signature = signature
        """None for an unknown op, and for a `Misfit`: both are opaque."""
        self.output_dtypes: tuple[DType, ...] = ()
        self.input_count: int | None = None
        self.effect = Effect.WRITES
        self.functions = _function_names(attrs)
        self.equivalent: Op = self
        """Shared by ops that differ only in whether defaults are spelled out."""
        if signature is None:
            return
        complete = {**signature.defaults, **attrs}
        for field in self.fields:
            setattr(self, field, complete[field])
        self.output_dtypes = sum((arg.dtypes(complete) for arg in signature.outputs), ())
        self.input_count = sum(arg.count(complete) for arg in signature.inputs)
        if self.declared_effect is not None:
            self.effect = self.declared_effect
        elif signature.is_stateful or any(arg.is_ref for arg in signature.inputs):
            self.effect = Effect.WRITES
        elif signature.outputs or name == "NoOp":  # Any other is there for its effect, as Abort is.
            self.effect = Effect.NONE

    def __repr__(self) -> str:
        return self.name

    def attr(self, name: str) -> Any:
        """An attribute's value, else its default, else None."""
        if name in self.attrs:
            return self.attrs[name]
        return self.signature.defaults.get(name) if self.signature else None

    @functools.cached_property
    def input_dtypes(self) -> tuple[DType, ...]:
        """Empty for an unknown op."""
        if self.signature is None:
            return ()
        attrs = {**self.signature.defaults, **self.attrs}
        return tuple(dtype for arg in self.signature.inputs for dtype in arg.dtypes(attrs))

    @property
    def colocation_groups(self) -> tuple[str, ...]:
        """The entries of `_class`, such as "loc:@w"; none unless it is a list of strings."""
        groups = self.attrs.get("_class")
        return groups if type(groups) is tuple and groups and type(groups[0]) is str else ()

    def check_attributes(self) -> None:
        """Raises ShapeError for values that the signature allows, but no kernel does."""

    @property
    def has_kernel(self) -> bool:
        return type(self).compute is not Op.compute

    def infer(self, *inputs: Any, **_: Any) -> Inferred:
        """Output types from input `TensorType`s; a list for ops with several outputs.

        It may assume that the op succeeds, and raise ShapeError when it cannot.
        """
        return None

    def compute(self, *inputs: Any, **_: Any) -> Computed:
        """Output arrays from read-only input arrays; raises wherever TensorFlow would fail."""
        raise Unsupported(f"{self.name} has no kernel")

    def outputs_for(self, *inputs: Any) -> list[Array]:
        """What `compute` gives, as one array for each output."""
        computed = self.compute(*inputs)
        return list(map(np.asarray, computed if isinstance(computed, list) else [computed]))

    @property
    def can_run(self) -> bool:
        return self.has_kernel or type(self).run is not Op.run

    def run(self, *inputs: Any, **_: Any) -> Computed:
        """`compute` for an executor: any of the results that TensorFlow may give will do.

        Override it where there is a faster way, or alone for an op that is never to be folded.
        """
        return self.compute(*inputs)


def _function_names(attrs: Attrs) -> tuple[str, ...]:
    names: list[str] = []
    for value in attrs.values():
        for item in value if type(value) is tuple else (value,):
            if type(item) is not FunctionRef:
                break
            names += [item.name, *_function_names(dict(item.attrs))]
    return tuple(names)
