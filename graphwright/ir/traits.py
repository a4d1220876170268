"""The values that the traits of an `Op` take."""

from __future__ import annotations

import enum
from typing import NamedTuple


class PrecisionClass(enum.Enum):
    """Whether mixed precision may run an op in 16-bit floats."""

    ALLOW = "allow"
    """Much faster in 16 bits, and accurate enough."""
    INFER = "infer"
    """Safe on the results of allowed ops, but not on those of denied ones."""
    CLEAR = "clear"
    """Does no arithmetic, so it adds no error."""
    DENY = "deny"
    """Its results may need the range or the precision of float32."""


ALLOW, INFER, CLEAR, DENY = PrecisionClass


class Conditioning(enum.Enum):
    """How a rounding error in an operand shows in an op's results."""

    NONE = enum.auto()
    """The results do not depend on the operand's digits, as with Shape."""
    SMOOTH = enum.auto()
    """Each result is off about as much as one element is: arithmetic and data movement."""
    SUM = enum.auto()
    """Many elements go into each result, in an order that is the kernel's choice."""
    THRESHOLD = enum.auto()
    """A result jumps at a few values, as with Less and ArgMax, or may magnify the error."""
    EDGE = enum.auto()
    """The domain ends or has a pole, as that of Sqrt does at zero."""
    DIVISOR = enum.auto()
    """An edge at zero alone: away from it, a relative error stays as large as it is."""
    STEP = enum.auto()
    """A result jumps at many values, as with Floor, or tells any two apart, as with Equal."""


NONE, SMOOTH, SUM, THRESHOLD, EDGE, DIVISOR, STEP = Conditioning


class ResultSign(enum.Enum):
    """What is known of the sign of an op's result."""

    ANY = enum.auto()
    NOT_NEGATIVE = enum.auto()
    POSITIVE = enum.auto()
    INHERITED = enum.auto()
    """Positive, or not negative, if all of the first operand is."""
    OF_ALL = enum.auto()
    """The same, if all operands are."""
    OF_ANY = enum.auto()
    """The same, if any operand is."""
    OF_SUM = enum.auto()
    """Not negative if no operand is, and then positive if one is."""
    OF_LOWER_BOUND = enum.auto()
    """As the second operand."""


ANY, NOT_NEGATIVE, POSITIVE, INHERITED, OF_ALL, OF_ANY, OF_SUM, OF_LOWER_BOUND = ResultSign


class Outputs(enum.Enum):
    """What happens to an op's outputs when the axes of its images are permuted."""

    FIRST = enum.auto()
    """The first is an image, and is permuted too."""
    EACH = enum.auto()
    """All are images."""
    FEWER_AXES = enum.auto()
    """Some axes are gone, and the order of the others may change."""
    SHAPES = enum.auto()
    """Each has one element for each axis of an operand."""
    SAME = enum.auto()


class Ports(NamedTuple):
    """The operands, by position, that depend on the order of an image's axes."""

    images: tuple[int, ...] | None = (0,)
    """None stands for all but the one that holds axes."""
    vectors: tuple[int, ...] = ()
    """These have one row for each axis."""
    axes: int | None = None
    """This one holds numbers of axes."""
    outputs: Outputs = Outputs.FIRST
    exact: bool = True
    """Whether floats keep their bits in another layout."""
