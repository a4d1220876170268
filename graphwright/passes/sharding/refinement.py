"""Infers types through a whole nest, the elements of its lists included.

The gradient of a loop pops every tensor and shape that it needs from a list. Only by what was
pushed can its batch be told from its other sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from graphwright.analysis.inference import assume
from graphwright.ir import Dim, Function, Graph, Node, Symbolic, TensorType, Value, dtypes, shapes
from graphwright.ir.shapes import UNKNOWN_TYPE
from graphwright.ir.symbols import Derived, Symbol
from graphwright.ops.control_flow import While
from graphwright.ops.lists import Access, TensorListLength, TensorListReserve, access_of
from graphwright.ops.runtime import Table, TableRead
from graphwright.ops.shaping import Reshape
from graphwright.passes.sharding import containers
from graphwright.passes.sharding.containers import Family, is_container
from graphwright.passes.sharding.nest import Nest

_CONTAINER = TensorType(dtypes.VARIANT, ())


def infer(
    nest: Nest, assumed: Mapping[Value, TensorType], visit: Callable[[Node], None] = lambda _: None
) -> None:
    """Infer all types afresh, but for the `assumed` ones. A container then holds one element.

    `visit` sees each node, also with the types of a loop's first iteration.
    """
    _Refinement(nest, assumed, visit).run()


class _Refinement:
    def __init__(
        self, nest: Nest, assumed: Mapping[Value, TensorType], visit: Callable[[Node], None]
    ) -> None:
        self._nest, self._assumed, self._visit = nest, assumed, visit
        self._inference, self._families = nest.workspace.inference, containers.families(nest)
        dims = (dim for known in assumed.values() for dim in known.shape or ())
        self._lasting = {s for dim in dims if isinstance(dim, Symbolic) for s in dim.symbols}
        """The symbols that mean one size in the whole step, and not just in one iteration."""
        self._elements: dict[Family, TensorType] = {}
        self._lengths: dict[Family, Dim] = {}

    def run(self) -> None:
        """Weaken the types of the elements until they hold of all that is written."""
        before = None
        while before != (self._elements, self._lengths):
            before = dict(self._elements), dict(self._lengths)
            self._sweep(self._nest.context.graph)

    def _sweep(self, graph: Graph) -> None:
        self._nest.context.check_time()
        order = graph.ordered()
        for value in (value for node in order for value in node.outputs):
            value.type = UNKNOWN_TYPE
        for node in order:
            if bodies := self._nest.bodies(node):
                through = self._loop if isinstance(node.op, While) else self._branches
                for value, known in zip(node.outputs, through(node, bodies), strict=True):
                    assume(value, known)
                node.stale = False
            else:
                self._inference.refresh(node)
                self._access(node)
                self._follow_rows(node)
            for value in node.outputs:
                if value in self._assumed:
                    value.type = self._assumed[value]
                elif (family := self._families.get(value)) and not family.is_opaque:
                    value.type = _CONTAINER._replace(held=self._elements.get(family))
            self._visit(node)

    def _call(self, body: Function, arguments: Sequence[TensorType]) -> list[TensorType]:
        for node, known in zip(body.arguments, arguments, strict=True):
            self._inference.declared[node] = [known]
        self._sweep(body.graph)
        return _passed(node.inputs[0] for node in body.results)

    def _loop(self, node: Node, bodies: list[Function]) -> list[TensorType]:
        (cond, body), types, before = bodies, _passed(node.inputs), None
        while types != before:
            before, types = types, list(map(TensorType.join, types, self._call(body, types)))
        self._call(cond, types)
        return types

    def _branches(self, node: Node, bodies: list[Function]) -> list[TensorType]:
        types, *others = (self._call(body, _passed(node.inputs[1:])) for body in bodies)
        for other in others:
            types = list(map(TensorType.join, types, other))
        return types

    def _follow_rows(self, node: Node) -> None:
        """Name the sizes that plain inference leaves open, because of some rare case."""
        if isinstance(node.op, Reshape) and -1 in (stated := node.inputs[1].type.items or ()):
            # This differs only beside a size of 0, and so only in the shape of an empty tensor.
            sizes = node.inputs[0].type.size, shapes.product(dim for dim in stated if dim != -1)
            size, result = shapes.quotient(*map(shapes.unwrapped, sizes)), node.outputs[0]
            assume(result, result.type.with_shape(tuple(size if d == -1 else None for d in stated)))
        elif isinstance(node.op, TableRead) and len(node.inputs) == 3:
            (_, keys, default), result = node.inputs, node.outputs[0]
            if default.type.rank == 0 and self._are_keys_scalars:
                assume(result, result.type.with_shape(keys.type.shape))

    @functools.cached_property
    def _are_keys_scalars(self) -> bool:
        """Only a dense table may have others, and only that takes operands."""
        nodes = (n for graph in self._nest.workspace.module.graphs() for n in graph.nodes.values())
        return not any(isinstance(node.op, Table) and node.inputs for node in nodes)

    def _access(self, node: Node) -> None:
        if (access := access_of(node.op)) is None:
            return
        held = (self._families[x] for x in (*node.inputs, *node.outputs) if is_container(x))
        if (family := next(held, None)) is None or family.is_opaque:
            return
        if access.written is not None and not is_container(item := node.inputs[access.written]):
            self._write(family, item.type, access)
        elif access.read is not None and not is_container(item := node.outputs[access.read]):
            self._read(family, item, access)
        elif isinstance(node.op, TensorListReserve):
            self._note_length(family, (node.inputs[1].type.items or [None])[0])
        elif isinstance(node.op, TensorListLength):
            assume(node.outputs[0], TensorType(dtypes.INT32, (), (self._length(family),)))

    def _write(self, family: Family, item: TensorType, access: Access) -> None:
        shape = item.shape and tuple(map(self._if_lasting, item.shape))
        items = item.items and tuple(map(self._if_lasting, item.items))
        if access.is_stacked:
            self._note_length(family, shape[0] if shape else None)
            shape = shape and shape[1:]
        element = TensorType(item.dtype, shape, items if family.keeps_values else None)
        self._elements[family] = self._elements.get(family, element).join(element)

    def _read(self, family: Family, item: Value, access: Access) -> None:
        inputs, known = item.node.inputs, self._elements.get(family)
        stated = None if access.element_shape is None else inputs[access.element_shape].type
        if (known is None or known.shape is None) and stated and stated.rank == 1 and stated.items:
            known = TensorType(item.dtype, tuple(None if d == -1 else d for d in stated.items))
        if known is None or known.shape is None or known.dtype is not item.dtype:
            return
        if access.is_stacked:
            picked = inputs[1].type.size if len(inputs) > 2 else self._length(family)
            known = known.with_shape((picked, *known.shape))
        assume(item, known)

    def _note_length(self, family: Family, length: Dim) -> None:
        length = self._if_lasting(length)
        self._lengths[family] = length if self._lengths.get(family, length) == length else None

    def _length(self, family: Family) -> Dim:
        return None if family.is_resized else self._lengths.get(family)

    def _if_lasting(self, dim: Dim) -> Dim:
        return None if isinstance(dim, Symbolic) and not all(map(self._lasts, dim.symbols)) else dim

    def _lasts(self, symbol: Symbol) -> bool:
        if isinstance(symbol, Derived):
            return all(map(self._if_lasting, symbol.operands))
        return symbol in self._lasting


def _passed(values: Iterable[Value]) -> list[TensorType]:
    """A container's elements go by its family, and not through each loop."""
    return [
        value.type._replace(held=None) if is_container(value) else value.type for value in values
    ]
