"""NodeDef to `Node` and back.

After its name, op and inputs, a NodeDef's bytes repeat from node to node. Each distinct remainder
is decoded once and encoded once, which is most of why reading and writing are fast.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphwright.errors import InputError
from graphwright.formats import attributes, wire
from graphwright.ir import Extras, Node, Op, ShapeAttr, Tensor
from graphwright.ops import OpTable
from graphwright.ops.sources import Const

_NAME, _OP, _INPUT, _DEVICE, _ATTR = 1, 2, 3, 4, 5
_SHAPE_HINT = "_output_shapes"
_CACHED_BYTES = 1024
_SHOWN_ELEMENTS = 16
_VALUE_KEY = wire.delimited(1, b"value")
_PATH_TO_CONTENT = 2, 8, 4
"""From an attribute's entry to its value, its tensor, and that tensor's content."""

Unlinked: TypeAlias = tuple[Node, list[str]]
"""A node, and its inputs as the file spells them."""
_Tail: TypeAlias = tuple[Op, str, Extras | None]
"""What the remainder of a NodeDef holds: the op with its attributes, the device, and extras."""


class _ConstLayout(NamedTuple):
    """The bytes of a Const's remainder around its tensor's content. Weights of one type and shape
    differ in that content only, so the rest need not be parsed again."""

    before: bytes
    after: bytes
    tensor_start: int
    example: Tensor
    device: str
    extras: Extras | None

    @staticmethod
    def of(tail: Any, found: list[wire.Field], known: _Tail) -> _ConstLayout | None:
        """None unless the tensor ends in dense content."""
        op, device, extras = known
        if type(op) is not Const or len(op.attrs) != 2 or op.value.dtype.numpy in (None, object):
            return None
        path = [f for f in found if f[0] == _ATTR and tail[f[3] : f[3] + 7] == _VALUE_KEY][-1:]
        for number in _PATH_TO_CONTENT:
            inner = wire.fields(tail, *path[-1][3:]) if path else []
            if not inner or inner[-1][:2] != (number, wire.DELIMITED):
                return None
            path.append(inner[-1])
        start, stop = path[-1][3:]
        before, after = bytes(tail[:start]), bytes(tail[stop:])
        is_dense = stop > start and stop - start == op.value.stored_bytes
        return (
            _ConstLayout(before, after, path[-2][3], op.value, device, extras) if is_dense else None
        )

    def tensor(self, tail: Any) -> Tensor | None:
        start, stop = len(self.before), len(tail) - len(self.after)
        if tail[:start] != self.before or tail[stop:] != self.after:
            return None
        dtype = self.example.dtype
        stored = np.frombuffer(tail[start:stop], dtype.numpy)
        return Tensor(dtype, self.example.shape, stored, tail[self.tensor_start : stop])


class NodeReader:
    """Reads the NodeDefs of one file."""

    def __init__(self, ops: OpTable) -> None:
        self.ops = ops
        self._tails: dict[tuple[bytes, bytes], _Tail] = {}
        self._layouts: dict[int, _ConstLayout] = {}
        self._entries: dict[bytes, tuple[str, Any]] = {}

    def read(self, view: memoryview) -> Unlinked:
        """Make a node without edges from an encoded NodeDef."""
        small = len(view) <= _CACHED_BYTES
        data: Any = view.tobytes() if small else view
        name, op_name, inputs = "", b"", []
        at, end = 0, len(data)
        while at < end - 1 and (tag := data[at]) in (0x0A, 0x12, 0x1A):
            length, start = data[at + 1], at + 2
            if length >= 0x80:
                length, start = wire.read_varint(data, at + 1)
            at = start + length
            if tag == 0x1A:
                inputs.append(str(data[start:at], "utf-8"))
            elif tag == 0x0A:
                name = str(data[start:at], "utf-8")
            else:
                op_name = bytes(data[start:at])
        if at > end:
            raise wire.WireError("a node's field runs past its end")
        tail = data[at:]
        known = self._tails.get((op_name, tail)) if small else None
        layout = self._layouts.get(len(tail)) if known is None and op_name == b"Const" else None
        if layout and (tensor := layout.tensor(tail)):
            known = self.ops.constant(tensor), layout.device, layout.extras
        elif known is None:
            found = wire.fields(tail)
            if any(field[0] <= _INPUT and field[1] == wire.DELIMITED for field in found):
                return self.read(_in_field_order(view))
            try:
                known = self._read_tail(op_name.decode(), tail, found)
            except InputError as error:
                raise InputError(f"node {name!r}: {error}") from None
            if small:
                self._tails[op_name, tail] = known
            if op_name == b"Const" and (layout := _ConstLayout.of(tail, found, known)):
                self._layouts[len(tail)] = layout
        return Node(name, *known), inputs

    def _read_tail(self, op_name: str, tail: Any, found: list[wire.Field]) -> _Tail:
        device, rest = "", b""
        attrs: dict[str, Any] = {}
        for number, kind, start, at, stop in found:
            if number == _ATTR and kind == wire.DELIMITED:
                key, attrs[key] = self._read_entry(tail[at:stop])
            elif number == _DEVICE and kind == wire.DELIMITED:
                device = str(tail[at:stop], "utf-8")
            else:
                rest += tail[start:stop]
        hint = attrs.pop(_SHAPE_HINT, None)
        if type(hint) is not tuple or not all(type(shape) is ShapeAttr for shape in hint):
            hint = None
        if not op_name:
            raise InputError("it has no op")
        value = attrs.get("value") if op_name == "Const" else None
        if type(value) is Tensor and attrs.get("dtype", value.dtype) is not value.dtype:
            raise InputError(f"it is declared {attrs['dtype']}, but its value is {value.dtype}")
        return self.ops.get(op_name, attrs), device, Extras(hint, rest) if hint or rest else None

    def _read_entry(self, entry: Any) -> tuple[str, Any]:
        if small := len(entry) <= _CACHED_BYTES:
            entry = bytes(entry)
            if known := self._entries.get(entry):
                return known
        parts = {number: entry[at:stop] for number, _, _, at, stop in wire.fields(entry)}
        known = str(parts.get(1, b""), "utf-8"), attributes.decode(parts.get(2, b""))
        if small:
            self._entries[entry] = known
        return known


def _in_field_order(view: memoryview) -> memoryview:
    ordered = sorted(wire.fields(view), key=lambda field: (field[1] != wire.DELIMITED, field[0]))
    return memoryview(b"".join(view[start:stop] for _, _, start, _, stop in ordered))


class NodeWriter:
    """Encodes nodes. `without_weights` is for viewers, which need only the types of constants."""

    def __init__(self, without_weights: bool = False) -> None:
        self._without_weights = without_weights
        self._ops: dict[Op, tuple[bytes, wire.Chunks, int]] = {}
        self._entries: dict[tuple[str, str], wire.Chunks] = {}

    def write(
        self, out: wire.Chunks, tag: bytes, node: Node, inputs: list[str], keep_hint: bool
    ) -> None:
        """Append a NodeDef as a field with this tag."""
        op_field, attrs, attrs_size = self._ops.get(node.op) or self._encode_op(node.op)
        varint = wire.varint
        name = node.name.encode()
        parts = [b"\x0a", varint(len(name)), name, op_field]
        for text in inputs:
            name = text.encode()
            parts += (b"\x1a", varint(len(name)), name)
        if node.device:
            parts.append(wire.delimited(_DEVICE, node.device.encode()))
        extras, rest = node.extras, b""
        if extras is not None:
            rest = extras.rest
            keep_hint = keep_hint or node.op.signature is None
            if keep_hint and extras.hint and _is_plausible(extras.hint, node):
                parts += self._encode_entry(_SHAPE_HINT, extras.hint)  # type: ignore[arg-type]
        head = b"".join(parts)
        out.append(tag + varint(len(head) + attrs_size + len(rest)) + head)
        out += attrs
        if rest:
            out.append(rest)

    def _encode_op(self, op: Op) -> tuple[bytes, wire.Chunks, int]:
        chunks: wire.Chunks = []
        for key in sorted(op.attrs):
            value = op.attrs[key]
            if self._without_weights and type(value) is Tensor and value.stored is not None:
                value = Tensor(value.dtype, value.shape, value.stored[:_SHOWN_ELEMENTS])
            chunks += self._encode_entry(key, value)
        size = wire.size(chunks)
        if size <= _CACHED_BYTES:
            chunks = [b"".join(chunks)]
        encoded = self._ops[op] = wire.delimited(_OP, op.written_name.encode()), chunks, size
        return encoded

    def _encode_entry(self, key: str, value: Any) -> wire.Chunks:
        # A repr tells 0.0 from -0.0, but does not show a tensor's contents.
        shown = repr(value)
        if chunks := self._entries.get((key, shown)):
            return chunks
        entry = [wire.delimited(1, key.encode()), *wire.framed(2, attributes.encode(value))]
        chunks = wire.framed(_ATTR, entry)
        if "Tensor(" not in shown:
            self._entries[key, shown] = chunks
        return chunks


def _is_plausible(hint: tuple[ShapeAttr, ...], node: Node) -> bool:
    """TensorFlow refuses to import a node whose hint contradicts the shape that it infers."""
    if node.op.signature is not None and len(hint) != len(node.outputs):
        return False
    for claimed, value in zip(hint, node.outputs, strict=False):
        inferred = value.type.shape
        if claimed.dims is None or inferred is None:
            continue
        if len(claimed.dims) != len(inferred) or any(
            isinstance(b, int) and a not in (None, b)
            for a, b in zip(claimed.dims, inferred, strict=True)
        ):
            return False
    return True
