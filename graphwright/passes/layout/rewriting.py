"""Turns the chosen nodes in place, and mends the edges that cross their border."""

from __future__ import annotations

from collections.abc import Callable

from graphwright.analysis.effects import taints_of
from graphwright.ir import Node, TensorType, Value
from graphwright.passes.layout import forms
from graphwright.passes.layout.facts import Facts
from graphwright.passes.layout.moves import Move
from graphwright.passes.layout.turns import Turn
from graphwright.rewrite import Builder, Context, edits


class Rewrite:
    def __init__(
        self,
        context: Context,
        turn: Turn,
        moves: dict[Node, Move],
        facts: Facts,
        link: Callable[[Node], Turn | None],
    ) -> None:
        self._context, self._turn, self._moves = context, turn, moves
        # All that is asked of `facts` is asked here, before the graph changes.
        operands = [node.inputs[i] for node, move in moves.items() for i in move.images]
        results = [node.outputs[i] for node, move in moves.items() for i in move.results]
        values = dict.fromkeys((*operands, *results))
        self._shapes = {value: facts.shape(value) for value in values}
        self._changing = {value for value in operands if facts.may_change(value)}
        neighbours = (node for value in values for node in (value.node, *value.users))
        self._links = {node: found for node in neighbours if (found := link(node))}
        self._turned: dict[Value, bool] = {}
        """The outputs that change: True for an image, False for its shape."""
        self._forms: dict[tuple[Value, str], Value] = {}
        self._leftovers: list[Node] = []

    def run(self) -> list[Node]:
        """Returns the nodes that were turned."""
        self._moves = {self._unnamed(node): move for node, move in self._moves.items()}
        for node, move in self._moves.items():
            self._turned.update((node.outputs[index], True) for index in move.results)
            self._turned.update((node.outputs[index], False) for index in move.shapes)
        self._serve_outsiders()
        for node, move in self._moves.items():
            self._turn_node(node, move)
        for node, turn in self._links.items():
            if turn == self._turn and node.alive and node.inputs[0] in self._turned:
                edits.replace_with_value(self._context, node, node.inputs[0])
        edits.remove_unused(self._context, self._leftovers)
        return list(self._moves)

    def _unnamed(self, node: Node) -> Node:
        outputs, twin = list(node.outputs), edits.detach_name(self._context, node)
        for old, new in zip(outputs, twin.outputs, strict=True):
            if old in self._shapes:
                self._shapes[new] = self._shapes[old]
        return twin

    def _serve_outsiders(self) -> None:
        """Has whatever expects the old layout of a turned output read that instead."""
        turn, restored = self._turn, dict[Value, Value]()
        readers = dict.fromkeys(user for value in self._turned for user in value.users)
        for value in self._turned:
            value.type = _turned_type(value.type, turn, self._turned[value])
        for reader in readers:
            if self._links.get(reader) == turn:
                continue
            move, inputs = self._moves.get(reader), list(reader.inputs)
            images, vectors = (set(move.images), set(move.vectors)) if move else (set(), set())
            for position, value in enumerate(inputs):
                is_image = self._turned.get(value)
                if is_image is None or position in (images if is_image else vectors):
                    continue
                if value not in restored:
                    restored[value] = self._restored(value)
                inputs[position] = restored[value]
            if inputs != reader.inputs:
                self._context.graph.set_inputs(reader, inputs)

    def _restored(self, value: Value) -> Value:
        b, turn = Builder(self._context, value.node), self._turn
        if not self._turned[value]:
            return forms.vector(b, value, turn.back)
        shape = self._shapes[value]
        return forms.image(b, value, shape and turn.apply(shape), turn.back)

    def _turn_node(self, node: Node, move: Move) -> None:
        context, inputs = self._context, list(node.inputs)
        b = Builder(context, node)
        for position in move.images:
            inputs[position] = self._image(b, inputs[position])
        for position in move.vectors:
            if inputs[position] not in self._turned:
                inputs[position] = forms.vector(b, inputs[position], self._turn)
        for position, tensor in move.constants.items():
            inputs[position] = forms.in_place_of(b, inputs[position], tensor)
        self._leftovers += [value.node for value in node.inputs]
        op = context.workspace.op_like(node.op, **move.attrs) if move.attrs else node.op
        context.graph.set_op(node, op, node.extras and node.extras._replace(hint=None))
        context.graph.set_inputs(node, inputs)

    def _image(self, b: Builder, value: Value) -> Value:
        if value in self._turned:
            return value
        if value in self._changing:
            return self._late_copy(b, value)
        key = value, b.root.device
        if key not in self._forms:
            found = self._existing(b, value)
            self._forms[key] = found or forms.image(
                b, value, self._shapes.get(value, value.type.shape), self._turn
            )
        return self._forms[key]

    def _existing(self, b: Builder, value: Value) -> Value | None:
        """The turned form, if the graph has it already."""
        maker = value.node
        if self._links.get(maker) == self._turn.back:
            source = maker.inputs[0]
            if waits := edits.lost_dependencies(self._context, maker, [source]):
                source = b.Identity(source)
                self._wait(source.node, waits)
            return source
        for user in value.users:
            is_link = self._links.get(user) == self._turn
            if is_link and not user.controls and not user.inputs[1].node.controls:
                return user.outputs[0]
        return None

    def _late_copy(self, b: Builder, value: Value) -> Value:
        """A buffer that gets overwritten is read no earlier than the node read it."""
        start, waits = len(b.created), edits.controls_for_read(self._context, b.root, value)
        turned = forms.image(b, value, None, self._turn)
        for made in b.created[start:]:
            self._wait(made, waits)
        return turned

    def _wait(self, node: Node, controls: list[Node]) -> None:
        self._context.graph.add_controls(node, controls)
        node.taints = taints_of(node)


def _turned_type(known: TensorType, turn: Turn, is_image: bool) -> TensorType:
    if is_image:
        return known.with_shape(known.shape and turn.apply(known.shape))
    return known._replace(items=known.items and turn.apply(known.items))
