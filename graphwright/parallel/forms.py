"""How a value can lie on the replicas, and the ways in which an op can run there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphwright.ir import Value
from graphwright.ops.families import ADD, Combiner


class Form:
    pass


@dataclass(frozen=True)
class Whole(Form):
    """Each replica has all of it."""


@dataclass(frozen=True)
class Split(Form):
    """Replica i has the i-th of equal blocks. A handle has the form of what its variable holds."""

    axis: int


@dataclass(frozen=True)
class Partial(Form):
    """Merging the replicas' tensors gives the value."""

    merge: Combiner = ADD


@dataclass(frozen=True)
class Sizes(Form):
    """The shape of a value that is split on this axis: each replica has that of its block."""

    axis: int


@dataclass(frozen=True)
class Reserve(Form):
    """What the replicas' own batch normalization hands to its own gradient, and to nothing else."""


@dataclass(frozen=True)
class OnHost(Form):
    """It exists once, outside the replicas."""


@dataclass(frozen=True)
class AsItIs(Form):
    """For an operand of which any form will do."""


WHOLE, SUM, RESERVE, HOST, AS_IT_IS = Whole(), Partial(), Reserve(), OnHost(), AsItIs()


class Way(NamedTuple):
    """Given operands in these forms, each replica computes results in those."""

    takes: Sequence[Form]
    gives: Sequence[Form]
    build: Callable[..., Value | Sequence[Value]] | None = None
    """Takes a `Replica` and the operands. By default, a replica runs the op as it is."""
