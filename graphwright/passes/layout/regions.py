"""Chooses the nodes to turn, so that the fewest bytes are transposed.

Each node that could work in either layout is a vertex, and each image a net over the nodes that
make and read it: one Transpose serves all readers that disagree with its maker. A Transpose that
is there already counts as a node that is turned, as it makes or reads the turned form for free.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphwright.analysis import bonds, cuts
from graphwright.analysis.cuts import SINK, SOURCE, Net
from graphwright.ir import Node, Value
from graphwright.ops.bias import FormattedBias
from graphwright.ops.families import Formatted
from graphwright.ops.normalization import BatchNorm
from graphwright.passes.layout import moves
from graphwright.passes.layout.facts import Facts
from graphwright.passes.layout.moves import Move, StuckError
from graphwright.passes.layout.policy import Policy, Wish
from graphwright.passes.layout.turns import Turn, turn_of
from graphwright.rewrite import Context, constant

_TURNED, _UNTURNED = SOURCE, SINK
_EPILOGUE_NODES = 4
_BYTE = 64
"""The weight of a byte, in a unit that is small enough to settle only ties."""
_MAX_WEIGHT = 2**200


class Region:
    """All that can be reached from some seeds through nodes that work in either layout."""

    def __init__(self, context: Context, policy: Policy, facts: Facts, turn: Turn) -> None:
        self._context, self._policy, self._facts, self._turn = context, policy, facts, turn
        self._back = turn.back
        self._exact = not context.may_round()
        self._moves: dict[Node, Move | None] = {}
        self._images: dict[Value, None] = {}
        self._vertices: dict[Node, int] = {}
        self._turned_reads: dict[Node, dict[Value, int]] = {}

    def choose(self, seeds: Iterable[Node]) -> dict[Node, Move]:
        self._explore(seeds)
        members = {node: move for node, move in self._moves.items() if move}
        if not members:
            return {}
        self._number(members)
        nets = [*map(self._net, self._images), *self._leanings(members)]
        self._context.check_time()
        side = cuts.source_side(len(members) + 2, nets)
        return {node: move for node, move in members.items() if self._vertices[node] in side}

    def link(self, node: Node) -> Turn | None:
        """For a Transpose to or from the turned layout, which of the two it is."""
        turn = turn_of(node)
        is_ours = turn in (self._turn, self._back) and not self._facts.may_change(node.inputs[0])
        return turn if is_ours else None

    def _wish(self, node: Node) -> Wish:
        if not isinstance(node.op, Formatted):
            return Wish.FREE
        is_done = node.op.is_channels_first == self._turn.to_first
        return Wish.STAY if is_done else self._policy.wish(node)

    def _explore(self, seeds: Iterable[Node]) -> None:
        pending = list(seeds)
        for node in pending:
            if node in self._moves:
                continue
            self._moves[node] = None
            if link := self.link(node):
                images = [node.inputs[0] if link == self._turn else node.outputs[0]]
            elif move := self._plan(node):
                self._moves[node] = move
                read = self._turned_reads[node] = {}
                for value in (node.inputs[position] for position in move.images):
                    read[value] = read.get(value, 0) + 1
                images = [value for value in read if not self._is_broadcast(value)]
                images += [node.outputs[index] for index in move.results]
                pending += bonds.partners(node)
            else:
                continue
            for value in images:
                if value not in self._images and constant(value) is None:
                    self._images[value] = None
                    pending += value.node, *value.users

    def _plan(self, node: Node) -> Move | None:
        if (ports := node.op.ports) is None or (wish := self._wish(node)) is Wish.STAY:
            return None
        # A node that must move has no kernel where it is, and so no bits to keep.
        is_sensitive = not (ports.exact or wish is Wish.MUST or self._context.may_round(node))
        try:
            return moves.plan(node, self._turn, self._facts, self._exact or is_sensitive)
        except StuckError as reason:
            if wish is Wish.MUST and moves.rank_of_images(node, self._facts) == self._turn.rank:
                self._context.skip(node, str(reason))
            return None

    def _is_broadcast(self, value: Value) -> bool:
        return self._facts.rank(value) not in (None, self._turn.rank)

    def _number(self, members: dict[Node, Move]) -> None:
        """Nodes that have to agree share a vertex."""
        for number, first in enumerate(members, 2):
            if first in self._vertices:
                continue
            group = bonds.group_of(first)
            obliged = [n for n in group if n in members and self._wish(n) is Wish.MUST]
            vertex = _TURNED if obliged else number
            if stuck := [node for node in group if node not in members]:
                vertex = _UNTURNED
                for node in obliged:
                    self._context.skip(node, f"it must have the layout of {stuck[0].name}")
            self._vertices.update((node, vertex) for node in group if node in members)

    def _weight(self, value: Value) -> int:
        shape = self._facts.shape(value)
        if shape is not None and self._turn.moves_nothing(shape):
            return _BYTE // 4
        return min(_BYTE * (1 + self._facts.traffic(value, self._turn.rank)), _MAX_WEIGHT)

    def _net(self, value: Value) -> Net:
        maker, move = value.node, self._moves[value.node]
        if move and value.index in move.results:
            ends = [self._vertices[maker]]
        else:
            ends = [_TURNED if self.link(maker) == self._back else _UNTURNED]
        if maker.role:
            ends.append(_UNTURNED)
        for user, count in value.users.items():
            if self.link(user) == self._turn:
                ends.append(_TURNED)
                continue
            turned = self._turned_reads.get(user, {}).get(value, 0)
            if turned:
                ends.append(self._vertices[user])
            if turned < count:
                ends.append(_UNTURNED)
        return Net(dict.fromkeys(ends), self._weight(value))

    def _leanings(self, members: dict[Node, Move]) -> Iterator[Net]:
        """What single nodes gain or lose by turning."""
        for node, vertex in self._vertices.items():
            read = self._turned_reads[node]
            for value in read:
                if self._is_broadcast(value) and constant(value) is None:
                    yield Net({vertex, _UNTURNED}, self._weight(value))
            if self._wish(node) is Wish.PREFER:
                made = (node.outputs[index] for index in members[node].results)
                yield Net({vertex, _TURNED}, sum(map(self._weight, (*read, *made))))
        for node in self._moves:
            is_layer = self._vertices.get(node) == _TURNED
            if is_layer or (
                self.link(node) == self._back and isinstance(node.inputs[0].node.op, Formatted)
            ):
                yield from (Net({vertex, _TURNED}, 1) for vertex in self._epilogue(node))

    def _epilogue(self, node: Node) -> Iterator[int]:
        """A layer's bias and activation stay with it if that costs nothing: they may be fused."""
        for _ in range(_EPILOGUE_NODES):
            if len(node.outputs[0].users) != 1:
                return
            (node,) = node.outputs[0].users
            is_step = node.op.elementwise or isinstance(node.op, FormattedBias | BatchNorm)
            if not is_step or node not in self._vertices:
                return
            yield self._vertices[node]
