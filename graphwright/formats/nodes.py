"""NodeDef to `Node` and back.

After its name, op and inputs, a NodeDef's bytes repeat from node to node. Each distinct remainder
is decoded once and encoded once, which is most of why reading and writing are fast.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from graphwright.formats import attributes, tensors, wire
from graphwright.ir import Extras, Node, Op, ShapeAttr, Tensor
from graphwright.ops import OpTable
from graphwright.support.errors import InputError

_NAME, _OP, _DEVICE, _ATTR = 1, 2, 4, 5
_SHAPE_HINT = "_output_shapes"
_CACHED_BYTES = 1024
_SHOWN_ELEMENTS = 16
_TEMPLATES_PER_LENGTH = 4

Unlinked: TypeAlias = tuple[Node, list[str]]
"""A node, and its inputs as the file spells them."""
_Tail: TypeAlias = tuple[Op, str, Extras | None]
"""What the remainder of a NodeDef holds: the op with its attributes, the device, and extras."""


class NodeReader:
    """Reads the NodeDefs of one file."""

    def __init__(self, ops: OpTable) -> None:
        self.ops = ops
        self._tails: dict[tuple[bytes, bytes | frozenset[bytes]], _Tail] = {}
        """By an op's name, and the remainder's bytes or, as maps have no order, its fields."""
        self._entries: dict[bytes, tuple[str, Any]] = {}
        self._templates: dict[int, list[tensors.Template]] = {}

    def read(self, view: memoryview) -> Unlinked:
        """Make a node without edges from an encoded NodeDef."""
        end = len(view)
        small = end <= _CACHED_BYTES
        data: Any = view.tobytes() if small else view
        name, op_name, inputs, at = "", b"", [], 0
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
        if known is None:
            try:
                known = self._read_tail(op_name, tail, small)
            except InputError as error:
                raise InputError(f"node {name!r}: {error}") from None
            if known is None:
                return self.read(_in_field_order(view))
            if small:
                self._tails[op_name, tail] = known
        return Node(name, *known), inputs

    def _read_tail(self, op_name: bytes, tail: Any, small: bool) -> _Tail | None:
        """None if it holds a field that belongs before it."""
        found = wire.fields(tail)
        key = (op_name, frozenset([tail[f[2] : f[4]] for f in found])) if small else None
        if key and (known := self._tails.get(key)):
            return known
        device, rest = "", b""
        attrs: dict[str, Any] = {}
        for number, kind, start, at, stop in found:
            if kind != wire.DELIMITED or number > _ATTR:
                rest += tail[start:stop]
            elif number == _ATTR:
                attr, attrs[attr] = self._read_entry(tail[at:stop])
            elif number == _DEVICE:
                device = str(tail[at:stop], "utf-8")
            else:
                return None
        is_unordered = len(found) == len(attrs) + bool(device)
        hint = attrs.pop(_SHAPE_HINT, None)
        if type(hint) is not tuple or not hint or type(hint[0]) is not ShapeAttr:
            hint = None
        if not op_name:
            raise InputError("it has no op")
        value = attrs.get("value") if op_name == b"Const" else None
        if type(value) is Tensor and attrs.get("dtype", value.dtype) is not value.dtype:
            raise InputError(f"it is declared {attrs['dtype']}, but its value is {value.dtype}")
        extras = Extras(hint, rest) if hint or rest else None
        known = self.ops.get(op_name.decode(), attrs), device, extras
        if key and is_unordered:
            self._tails[key] = known
        return known

    def _read_entry(self, entry: Any) -> tuple[str, Any]:
        if small := len(entry) <= _CACHED_BYTES:
            entry = bytes(entry)
            if known := self._entries.get(entry):
                return known
        for template in self._templates.get(len(entry), ()):
            if tensor := template.read(entry):
                return "value", tensor
        parts = {number: (at, stop) for number, _, _, at, stop in wire.fields(entry)}
        key, value = (entry[slice(*parts.get(number, (0, 0)))] for number in (1, 2))
        known = str(key, "utf-8"), attributes.decode(value)
        if small:
            self._entries[entry] = known
        if known[0] == "value" and type(known[1]) is Tensor and parts[2][1] == len(entry):
            templates = self._templates.setdefault(len(entry), [])
            templates[_TEMPLATES_PER_LENGTH:] = []
            templates[:0] = tensors.Template.around(known[1], entry)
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
