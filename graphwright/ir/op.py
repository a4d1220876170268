"""An op together with its attributes. The families in graphwright.ops subclass `Op`."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from graphwright.ir.attributes import Attrs, FunctionRef
from graphwright.ir.dtypes import FLOAT32, DType
from graphwright.ir.shapes import TensorType
from graphwright.ir.sizes import Types, elements, nbytes
from graphwright.ir.tensor import Array
from graphwright.ir.traits import Conditioning, Ports, PrecisionClass, ResultSign

Inferred: TypeAlias = TensorType | list[TensorType] | None
Computed: TypeAlias = Array | list[Array]

_POINTWISE, _ROUNDED_POINTWISE = Ports(None), Ports(None, exact=False)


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


_, SOURCE, READS, WRITES, FLOW = Effect
"""For hot code: looking a member up on its enum takes as long as a call."""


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
        """Count the tensors that it stands for."""
        if self.type_list_attr:
            return len(attrs[self.type_list_attr])
        return attrs[self.number_attr] if self.number_attr else 1

    def dtypes(self, attrs: Attrs) -> tuple[DType, ...]:
        """Give the type of each of its tensors."""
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

    @property
    def is_pure(self) -> bool:
        """Whether it shows no effect. An op without outputs is there for one, as Abort is."""
        takes_reference = any(arg.is_ref for arg in self.inputs)
        return bool(self.outputs) and not (self.is_stateful or takes_reference)


class Bodies(Protocol):
    """How an op that holds functions learns about them."""

    def result_types(self, function: FunctionRef, arguments: Types) -> list[TensorType] | None:
        """Infer a function's result types for these arguments, if it is known."""


class Op:
    """An op with its attributes, shared by all nodes that have the same ones.

    A subclass lists the attributes that it reads as annotated fields; they are filled from the
    node or from the op's defaults. It states its traits by overriding the class attributes and
    properties below. Their defaults are safe for an op of which nothing is known.
    """

    fields: ClassVar[tuple[str, ...]] = ()

    # Effects and control flow.

    declared_effect: ClassVar[Effect | None] = None
    """Overrides the signature's statefulness."""
    declared_harmless: ClassVar[bool | None] = None
    """Whether its effects end with the session. By default only a pure op's do."""
    is_random: bool = False
    """Draws random numbers, from a seed or not."""
    blocks: bool = False
    """Waits for more than its operands: another device, a queue, a lock, or the end of a loop."""
    runs_when_dead: bool = False
    """Runs in a branch that is not taken, too."""
    gives_back_edge: bool = False
    takes_back_edge: bool = False
    keeps_functions: bool = False
    """TensorFlow compiles or differentiates its functions as they stand."""

    # What it computes.

    exact: bool = True
    """`compute` gives TensorFlow's bits. Otherwise it may differ by rounding."""
    moves_data: ClassVar[bool] = False
    """Every output element is an input element or a filler: no arithmetic is done."""
    elementwise: bool = False
    """One output, each element of which depends on the broadcast inputs at that position only."""
    commutative: bool = False
    """Swapping the two operands keeps every bit, for real and integer types."""
    zero_sign_varies: ClassVar[bool] = False
    """The sign of a zero result may differ between the kernel's vectorized and scalar loops."""
    is_involution: ClassVar[bool] = False
    """Applied twice, it gives its operand back."""
    is_idempotent: ClassVar[bool] = False
    """Applied twice, it gives what it gives once."""
    is_increasing: ClassVar[bool] = False
    """An element-wise function that never decreases, and is defined for all real numbers."""
    bounded: ClassVar[bool] = False
    """`infer` may not know the output's size, but `compute` is safe to call: the output is at most
    a small multiple of the inputs, or the kernel refuses."""
    keeps_splats: ClassVar[bool] = False
    """`compute` does not expand a first operand that is one repeated element."""
    broadcasts: ClassVar[bool] = False
    """Takes operands of fewer axes than its result has, although it is not `elementwise`."""
    reads_bits: ClassVar[bool] = False
    """Its meaning depends on how its element type is encoded, as that of Bitcast does."""
    reads_only_shape: ClassVar[bool] = False
    """No result depends on an operand's elements."""
    has_dynamic_size: ClassVar[bool] = False
    """The size of a result depends on the elements of the data, as with Where and Unique."""
    is_average: ClassVar[bool] = False
    """Each result is a mean of elements of the first operand."""
    clamps: ClassVar[bool] = False
    """Each result is the least, the greatest or the median of its operands."""
    saturates: ClassVar[bool] = False
    """Over a range of operands its result is nearly constant, and so loses their digits."""
    sign: ClassVar[ResultSign] = ResultSign.ANY
    critical_operands: ClassVar[tuple[int, ...] | None] = None
    """The positions that `conditioning` holds for, if not all. The others are smooth."""
    defined_for_positives: ClassVar[bool] = False
    """No positive operand comes to the edge of its domain."""
    precision: ClassVar[PrecisionClass | None] = None
    """None keeps it in float32, as it must an op whose result jumps."""

    # Gradients.

    is_backward: bool = False
    """Occurs only in a backward pass, or in the update that follows one."""
    stops_gradient: ClassVar[bool] = False
    """Maps floats to floats, but has the gradient None."""

    # Cost. These are estimates: no rewrite's correctness may rest on them.

    is_view: ClassVar[bool] = False
    """Its result is the buffer of an operand."""
    is_resident: ClassVar[bool] = False
    """Its result is in memory before the graph runs, and stays there."""
    reads_part: ClassVar[bool] = False
    """Reads only as much as it writes, as a slice does."""
    flops_per_element: ClassVar[int] = 1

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
        """The names of all functions that it refers to."""
        self.canonical: Op | None = None
        """An earlier op that differs only in whether defaults are spelled out."""
        if signature is None:
            return
        complete = {**signature.defaults, **attrs}
        for field in self.fields:
            setattr(self, field, complete[field])
        self.output_dtypes = sum((arg.dtypes(complete) for arg in signature.outputs), ())
        self.input_count = sum(arg.count(complete) for arg in signature.inputs)
        if self.declared_effect is not None:
            self.effect = self.declared_effect
        elif signature.is_pure:
            self.effect = Effect.NONE

    def __repr__(self) -> str:
        return self.name

    @property
    def equivalent(self) -> Op:
        """The one op that stands for all ways to spell this one."""
        return self.canonical or self

    def attr(self, name: str) -> Any:
        """Read an attribute, or else its default, or else None."""
        if name in self.attrs:
            return self.attrs[name]
        return self.signature.defaults.get(name) if self.signature else None

    @functools.cached_property
    def input_dtypes(self) -> tuple[DType, ...]:
        """The type of each operand; empty for an unknown op."""
        if self.signature is None:
            return ()
        attrs = {**self.signature.defaults, **self.attrs}
        return tuple(dtype for arg in self.signature.inputs for dtype in arg.dtypes(attrs))

    @property
    def colocation_groups(self) -> tuple[str, ...]:
        """The entries of `_class`, such as "loc:@w"; none unless it is a list of strings."""
        groups = self.attrs.get("_class")
        return groups if type(groups) is tuple and groups and type(groups[0]) is str else ()

    def is_written_as(self, *families: type[Op]) -> bool:
        """Like `isinstance`, but true of a `Misfit` too. Use it for precautions only."""
        return isinstance(self, families)

    @classmethod
    def harmless_with(cls, signature: Signature, attrs: Attrs) -> bool:
        """Decide `is_harmless` without trusting the attributes to fit."""
        if cls.declared_harmless is not None:
            return cls.declared_harmless
        return signature.is_pure and not cls.declared_effect

    @property
    def is_harmless(self) -> bool:
        """Whether running it leaves no trace outside the session, whatever its functions do."""
        return self.signature is not None and self.harmless_with(self.signature, self.attrs)

    @property
    def is_nondeterministic(self) -> bool:
        """Whether two fresh sessions may get different results from it."""
        is_seeded = self.effect is Effect.NONE or self.attr("seed") or self.attr("seed2")
        return self.is_random and not is_seeded

    @property
    def checks_values(self) -> bool:
        """Whether its kernel fails on a bad index or divisor, which XLA would let pass."""
        return False

    @property
    def callees(self) -> tuple[FunctionRef, ...]:
        """The functions that it calls in a way that graphwright models; `functions` names all."""
        return ()

    def forwarded_operands(self, output: int = 0) -> Sequence[int]:
        """The positions of the operands of which this output is one, unchanged."""
        return ()

    @property
    def is_row_wise(self) -> bool:
        """Whether it treats each vector along the last axis alone, and keeps the shape."""
        return self.elementwise

    @property
    def may_alias_operand(self) -> bool:
        """Whether a result may share a variable's buffer, and so change with it."""
        return not self.elementwise

    @property
    def may_overwrite_operand(self) -> bool:
        """Whether TensorFlow's kernel puts its result in an operand that nothing else needs."""
        return self.elementwise

    @functools.cached_property
    def conditioning(self) -> Conditioning:
        """How it responds to rounding errors. An op that is little known is a threshold."""
        if self.signature is None:
            return Conditioning.THRESHOLD
        holds_tensors = any(t.is_container for t in (*self.input_dtypes, *self.output_dtypes))
        if self.moves_data or self.effect is Effect.FLOW or holds_tensors or not self.output_dtypes:
            return Conditioning.SMOOTH
        is_known = self.can_run or self.callees or type(self).infer is not Op.infer
        if not is_known or not all(dtype.is_inexact for dtype in self.output_dtypes):
            return Conditioning.THRESHOLD
        return Conditioning.SMOOTH if self.elementwise else Conditioning.SUM

    def conditioning_at(self, position: int) -> Conditioning:
        """How it responds to a rounding error in one operand."""
        is_critical = self.critical_operands is None or position in self.critical_operands
        return self.conditioning if is_critical else Conditioning.SMOOTH

    @property
    def float32_attrs(self) -> tuple[str, ...]:
        """The type attributes that make it work in float32, which mixed precision changes."""
        keys = ("T", "Tparams") if self.signature else ()
        return tuple(key for key in keys if self.attr(key) is FLOAT32)

    def with_precision(self, dtype: DType) -> tuple[str, Attrs]:
        """Give the name and the attributes of the op that does in this type what it does."""
        return self.name, {**self.attrs, **dict.fromkeys(self.float32_attrs, dtype)}

    @property
    def ports(self) -> Ports | None:
        """How it depends on the layout of images; None if it works in one layout only."""
        if not self.elementwise:
            return None
        # A vectorized kernel may round the last few elements of a tensor in another way.
        return _POINTWISE if self.exact else _ROUNDED_POINTWISE

    @property
    def is_channels_first(self) -> bool:
        """Whether its `data_format` puts the channels before the spatial axes."""
        return self.attr("data_format") in ("NCHW", "NCDHW", "CHANNELS_FIRST", "NCHW_VECT_C")

    @property
    def is_free(self) -> bool:
        """Whether it neither computes nor copies any element."""
        return self.is_view or self.is_resident

    def flops(self, inputs: Types, outputs: Types) -> int:
        """Estimate its arithmetic: two for a multiply-add, one for any other function."""
        if self.signature is None or not inputs or self.moves_data or self.is_free:
            return 0
        return self.flops_per_element * max(map(elements, (*inputs, *outputs)))

    def bytes_moved(self, inputs: Types, outputs: Types) -> int:
        """Estimate its memory traffic: each operand is read once, and each result written once."""
        if self.is_free:
            return 0
        return sum(map(nbytes, (*outputs, *(outputs if self.reads_part else inputs))))

    def likely_types(self, *inputs: Any, **_: Any) -> Types | None:
        """Guess output types that `infer` cannot promise, but that hold in nearly every graph."""
        return None

    def check_attributes(self) -> None:
        """Raise ShapeError for values that no kernel takes, and Unsupported for unmodelled ones."""

    @property
    def has_kernel(self) -> bool:
        """Whether it has a `compute`, and so can be folded."""
        return type(self).compute is not Op.compute

    def infer(self, *inputs: Any, **_: Any) -> Inferred:
        """Infer the output type from the input `TensorType`s, or a list if there are several.

        It may assume that the op succeeds, and raise ShapeError when it cannot.
        """
        return None

    def compute(self, *inputs: Any, **_: Any) -> Computed:
        """Compute the outputs from read-only arrays, and raise wherever TensorFlow would fail."""
        raise Unsupported(f"{self.name} has no kernel")

    def outputs_for(self, *inputs: Any) -> list[Array]:
        """Call `compute`, and return one array for each output."""
        computed = self.compute(*inputs)
        return list(map(np.asarray, computed if isinstance(computed, list) else [computed]))

    @property
    def can_run(self) -> bool:
        """Whether the NumPy executor can run it by `run`."""
        return self.has_kernel or type(self).run is not Op.run

    def run(self, *inputs: Any, **_: Any) -> Computed:
        """Compute for an executor, to which any result that TensorFlow may give will do.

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
