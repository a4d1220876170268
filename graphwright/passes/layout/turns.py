"""The two ways to move an image's channels: to the last axis, or to the one after the batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from graphwright.ir import Node, Role, Shape
from graphwright.rewrite import EXACT, ROUNDING, Rule, constant, declare

MOVE_CHANNELS_FIRST = declare(
    "move_channels_first", EXACT, "A region of images changes to NCHW or NCDHW.", floats=ROUNDING
)
MOVE_CHANNELS_LAST = declare(
    "move_channels_last", EXACT, "A region of images changes to NHWC or NDHWC.", floats=ROUNDING
)
T = TypeVar("T")


class Turn(NamedTuple):
    """A tensor is turned when it has been transposed by `order`."""

    order: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, to_first: bool) -> Turn:
        last = rank - 1
        return cls((0, last, *range(1, last)) if to_first else (0, *range(2, rank), 1))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def to_first(self) -> bool:
        return self.order[-1] != 1

    @property
    def back(self) -> Turn:
        return Turn.of(self.rank, not self.to_first)

    @property
    def rule(self) -> Rule:
        return MOVE_CHANNELS_FIRST if self.to_first else MOVE_CHANNELS_LAST

    def apply(self, items: Sequence[T]) -> tuple[T, ...]:
        """One item for each axis, in the new order."""
        return tuple(items[axis] for axis in self.order)

    def axis(self, old: int) -> int:
        return self.order.index(old % self.rank)

    def keeps_order_of(self, axes: Iterable[int]) -> bool:
        places = [self.axis(axis) for axis in axes]
        return places == sorted(places)

    def padded(self, shape: Shape) -> Shape:
        """As broadcasting sees it."""
        return (1,) * (self.rank - len(shape)) + shape

    def moves_nothing(self, shape: Shape) -> bool:
        """Whether the elements stay where they are in memory."""
        return self.keeps_order_of(i for i, dim in enumerate(self.padded(shape)) if dim != 1)


TURNS = {
    turn.order: turn for rank in (4, 5) for turn in (Turn.of(rank, False), Turn.of(rank, True))
}


def turn_of(node: Node) -> Turn | None:
    """The turn that this node makes, if it is a Transpose that may be bypassed."""
    if node.op.name != "Transpose" or node.op.signature is None:
        return None
    order = None if node.role & Role.OPAQUE else constant(node.inputs[1])
    return None if order is None or len(order.shape) != 1 else TURNS.get(order.type.ints or ())
