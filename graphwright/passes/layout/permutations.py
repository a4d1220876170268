"""The permutations that move an image's channels to the last axis, or to the second."""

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


class Permutation(NamedTuple):
    """The `perm` of a Transpose between channels-first and channels-last."""

    order: tuple[int, ...]

    @classmethod
    def of(cls, rank: int, to_first: bool) -> Permutation:
        """Make the permutation of this rank and direction."""
        last = rank - 1
        return cls((0, last, *range(1, last)) if to_first else (0, *range(2, rank), 1))

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.order)

    @property
    def to_first(self) -> bool:
        """Whether it moves the channels before the spatial axes."""
        return self.order[-1] != 1

    @property
    def inverse(self) -> Permutation:
        """The permutation that undoes it."""
        return Permutation.of(self.rank, not self.to_first)

    @property
    def rule(self) -> Rule:
        """The rule under which a region changes this way."""
        return MOVE_CHANNELS_FIRST if self.to_first else MOVE_CHANNELS_LAST

    def apply(self, items: Sequence[T]) -> tuple[T, ...]:
        """Reorder a sequence that has one item for each axis."""
        return tuple(items[axis] for axis in self.order)

    def axis(self, old: int) -> int:
        """Find where an axis goes."""
        return self.order.index(old % self.rank)

    def keeps_order_of(self, axes: Iterable[int]) -> bool:
        """Whether these axes stay in their order."""
        places = [self.axis(axis) for axis in axes]
        return places == sorted(places)

    def padded(self, shape: Shape) -> Shape:
        """Prepend ones up to the rank, as broadcasting does."""
        return (1,) * (self.rank - len(shape)) + shape

    def moves_nothing(self, shape: Shape) -> bool:
        """Whether the elements stay where they are in memory."""
        return self.keeps_order_of(i for i, dim in enumerate(self.padded(shape)) if dim != 1)


_ALL = [Permutation.of(rank, to_first) for rank in (4, 5) for to_first in (False, True)]
PERMUTATIONS = {perm.order: perm for perm in _ALL}


def permutation_of(node: Node) -> Permutation | None:
    """Find the permutation of a Transpose that moves channels and may be bypassed."""
    if node.op.name != "Transpose" or node.role & Role.OPAQUE:
        return None
    order = constant(node.inputs[1])
    return PERMUTATIONS.get(order.type.ints or ()) if order and len(order.shape) == 1 else None
