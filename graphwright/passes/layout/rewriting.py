"""Converts the chosen nodes in place, and puts transposes on the edges that cross their border."""

from __future__ import annotations

from collections.abc import Callable

from graphwright.analysis.effects import taints_of
from graphwright.ir import Node, TensorType, Value
from graphwright.passes.layout import transposes
from graphwright.passes.layout.conversions import Conversion
from graphwright.passes.layout.facts import ImageFacts
from graphwright.passes.layout.permutations import Permutation
from graphwright.rewrite import Builder, Context, edits


class RegionRewriter:
    """Applies the conversions of one region."""

    def __init__(
        self,
        context: Context,
        perm: Permutation,
        changes: dict[Node, Conversion],
        facts: ImageFacts,
        as_transpose: Callable[[Node], Permutation | None],
    ) -> None:
        self._context, self._perm, self._changes = context, perm, changes
        # All that is asked of `facts` is asked here, before the graph changes.
        operands = [node.inputs[i] for node, change in changes.items() for i in change.images]
        results = [node.outputs[i] for node, change in changes.items() for i in change.results]
        values = dict.fromkeys((*operands, *results))
        self._shapes = {value: facts.shape(value) for value in values}
        self._changing = {value for value in operands if facts.may_change(value)}
        neighbours = (node for value in values for node in (value.node, *value.users))
        self._transposes = {node: found for node in neighbours if (found := as_transpose(node))}
        self._converted: dict[Value, bool] = {}
        """The outputs that change: True for an image, False for its shape."""
        self._made: dict[tuple[Value, str], Value] = {}
        self._leftovers: list[Node] = []

    def run(self) -> list[Node]:
        """Edit the graph, and return the converted nodes."""
        self._changes = {self._detach_name(node): change for node, change in self._changes.items()}
        for node, change in self._changes.items():
            self._converted.update((node.outputs[index], True) for index in change.results)
            self._converted.update((node.outputs[index], False) for index in change.shapes)
        self._restore_for_outside_readers()
        for node, change in self._changes.items():
            self._convert_node(node, change)
        for node, perm in self._transposes.items():
            if perm == self._perm and node.alive and node.inputs[0] in self._converted:
                edits.replace_with_value(self._context, node, node.inputs[0])
        edits.remove_unused(self._context, self._leftovers)
        return list(self._changes)

    def _detach_name(self, node: Node) -> Node:
        outputs, clone = list(node.outputs), edits.detach_name(self._context, node)
        for old, new in zip(outputs, clone.outputs, strict=True):
            if old in self._shapes:
                self._shapes[new] = self._shapes[old]
        return clone

    def _restore_for_outside_readers(self) -> None:
        """Transpose converted outputs back for the readers that expect the old layout."""
        perm, restored = self._perm, dict[Value, Value]()
        readers = dict.fromkeys(user for value in self._converted for user in value.users)
        for value in self._converted:
            value.type = _converted_type(value.type, perm, self._converted[value])
        for reader in readers:
            if self._transposes.get(reader) == perm:
                continue
            change, inputs = self._changes.get(reader), list(reader.inputs)
            images, vectors = (
                (set(change.images), set(change.vectors)) if change else (set(), set())
            )
            for position, value in enumerate(inputs):
                is_image = self._converted.get(value)
                if is_image is None or position in (images if is_image else vectors):
                    continue
                if value not in restored:
                    restored[value] = self._restored(value)
                inputs[position] = restored[value]
            if inputs != reader.inputs:
                self._context.graph.set_inputs(reader, inputs)

    def _restored(self, value: Value) -> Value:
        b, perm = Builder(self._context, value.node), self._perm
        if not self._converted[value]:
            return transposes.vector(b, value, perm.inverse)
        shape = self._shapes[value]
        return transposes.image(b, value, shape and perm.apply(shape), perm.inverse)

    def _convert_node(self, node: Node, change: Conversion) -> None:
        context, inputs = self._context, list(node.inputs)
        b = Builder(context, node)
        for position in change.images:
            inputs[position] = self._image(b, inputs[position])
        for position in change.vectors:
            if inputs[position] not in self._converted:
                inputs[position] = transposes.vector(b, inputs[position], self._perm)
        for position, tensor in change.constants.items():
            inputs[position] = transposes.constant_like(b, inputs[position], tensor)
        self._leftovers += [value.node for value in node.inputs]
        op = context.workspace.op_like(node.op, **change.attrs) if change.attrs else node.op
        context.graph.set_op(node, op, node.extras and node.extras._replace(hint=None))
        context.graph.set_inputs(node, inputs)

    def _image(self, b: Builder, value: Value) -> Value:
        if value in self._converted:
            return value
        if value in self._changing:
            return self._late_copy(b, value)
        key = value, b.root.device
        if key not in self._made:
            found = self._existing(b, value)
            self._made[key] = found or transposes.image(
                b, value, self._shapes.get(value, value.type.shape), self._perm
            )
        return self._made[key]

    def _existing(self, b: Builder, value: Value) -> Value | None:
        """Find the value in the new layout, if the graph has it already."""
        producer = value.node
        if self._transposes.get(producer) == self._perm.inverse:
            source = producer.inputs[0]
            if controls := edits.lost_dependencies(self._context, producer, [source]):
                source = b.Identity(source)
                self._add_controls(source.node, controls)
            return source
        for user in value.users:
            is_wanted = self._transposes.get(user) == self._perm
            if is_wanted and not user.controls and not user.inputs[1].node.controls:
                return user.outputs[0]
        return None

    def _late_copy(self, b: Builder, value: Value) -> Value:
        """Transpose a buffer that gets overwritten, no earlier than the node read it."""
        start, controls = len(b.created), edits.controls_for_read(self._context, b.root, value)
        converted = transposes.image(b, value, None, self._perm)
        for made in b.created[start:]:
            self._add_controls(made, controls)
        return converted

    def _add_controls(self, node: Node, controls: list[Node]) -> None:
        self._context.graph.add_controls(node, controls)
        node.taints = taints_of(node)


def _converted_type(known: TensorType, perm: Permutation, is_image: bool) -> TensorType:
    if is_image:
        return known.with_shape(known.shape and perm.apply(known.shape))
    return known._replace(items=known.items and perm.apply(known.items))
