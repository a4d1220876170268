"""How a rule makes nodes: `b.Mul(x, b.const(2))`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from graphwright.ir import DType, Node, Op, Tensor, TensorType, Unsupported, Value, dtypes
from graphwright.ops import signatures
from graphwright.ops.fused import Fused
from graphwright.rewrite import edits
from graphwright.rewrite.context import Context
from graphwright.rewrite.matchers import may_look_through

_Result = TypeVar("_Result")


class IndexOverflowError(OverflowError):
    """A size or an index of the graph does not fit the 32 bits in which rewrites state it."""


class SensitiveError(Exception):
    """The rule would change the last bits of a sensitive value."""


def index_tensor(values: ArrayLike, node: Node) -> Tensor:
    """Sizes or indices of the node, as int32."""
    try:
        return Tensor.of(values, dtypes.INT32)
    except OverflowError:
        raise IndexOverflowError(f"{node.name!r} has a size beyond 32 bits") from None


class Builder:
    """Adds nodes that take their name, device and private attributes from `root`."""

    reason = ""
    """Why the rule has declined, if it has said so."""

    def __init__(self, context: Context, root: Node, rounds: bool = False) -> None:
        self.context = context
        self.root = root
        self.created: list[Node] = []
        self.log_start = len(context.graph.log)
        self._rounds = rounds

    def check_rounding(self) -> None:
        """Raise `SensitiveError` if the rule rounds and may not.

        Most matches are declined anyway, so this is put off until the rule builds something.
        """
        if self._rounds and not self.context.may_round(self.root):
            raise SensitiveError
        self._rounds = False

    def decline(self, reason: str) -> _Result | None:
        """Return None for a rule, which names the condition that failed. Only the page reads it.

        The reason completes "The rule does not apply: ...".
        """
        self.reason = reason
        return None

    @property
    def type(self) -> TensorType:
        """The type of the value being replaced."""
        return self.root.outputs[0].type

    def attr(self, name: str) -> Any:
        """An attribute of the root."""
        return self.root.op.attr(name)

    def may_look_through(self, node: Node) -> bool:
        """Whether a rule that walks further than its pattern does may pass this node."""
        return may_look_through(node, self.root)

    def may_absorb(self, value: Value) -> bool:
        """Whether it may pass this value's node, which nothing else needs: as `once` matches."""
        return value.has_one_use and may_look_through(value.node, self.root)

    def const(self, value: Tensor | ArrayLike, dtype: DType | None = None) -> Value:
        """A constant, by default of the root's element type."""
        tensor = value if isinstance(value, Tensor) else Tensor.of(value, dtype or self.type.dtype)
        return self.apply(self.context.workspace.ops.constant(tensor))

    def indices(self, values: ArrayLike) -> Value:
        """An int32 constant."""
        return self.const(index_tensor(values, self.root))

    def apply(self, op: Op, *inputs: Value) -> Value:
        """A node of an op that exists already. Returns its first output."""
        self.check_rounding()
        root = self.root
        node = edits.add(self.context, f"{root.name}/{op.name}", op, inputs, device=root.device)
        self.created.append(node)
        return node.outputs[0]

    def like(self, op: Op, *operands: Value | Sequence[Value], **changes: Any) -> Value:
        """The same op on other operands, with some attributes changed."""
        return self.build(op.name, *operands, **{**op.attrs, **changes})

    def build(self, name: str, /, *operands: Value | Sequence[Value], **attrs: Any) -> Value:
        """A node of the named op. Type and length attributes follow from the operands."""
        signature = signatures.signature(name)
        assert signature is not None, name
        inputs: list[Value] = []
        for arg, operand in zip(signature.inputs, operands, strict=True):
            values = [operand] if isinstance(operand, Value) else operand
            inputs += values
            if arg.number_attr:
                attrs[arg.number_attr] = len(values)
            if arg.type_list_attr:
                attrs[arg.type_list_attr] = tuple(value.dtype for value in values)
            elif arg.type_attr:
                attrs[arg.type_attr] = values[0].dtype
        op = self.context.workspace.ops.get(name, {**edits.inherited_attrs(self.root.op), **attrs})
        assert op.signature is not None, (name, attrs)
        return self.apply(op, *inputs)

    def unfused(self, op: Fused, operands: Sequence[Value]) -> list[Value]:
        """The plain ops that a fused or composite op stands for. Returns their results."""

        def apply(plain: Op, *inputs: Any) -> Any:
            if plain.signature is None or plain.input_count != len(inputs):
                raise Unsupported(f"its attributes do not fit {plain.name}")
            pairs = zip(inputs, plain.input_dtypes, strict=True)
            values = [x if isinstance(x, Value) else self.const(x, dtype) for x, dtype in pairs]
            attrs = {**edits.inherited_attrs(self.root.op), **plain.attrs}
            made = self.apply(self.context.workspace.ops.get(plain.name, attrs), *values).node
            return made.outputs if len(made.outputs) > 1 else made.outputs[0]

        return op.unfused(apply, operands)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(self.build, name)
