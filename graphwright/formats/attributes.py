"""AttrValue to plain Python and back, losing nothing."""

from __future__ import annotations

from typing import Any

from graphwright.formats import tensors, wire
from graphwright.ir import Buffer, DType, Tensor, dtypes
from graphwright.ir.attributes import AttrParameter, FunctionRef, RawAttr, ShapeAttr
from graphwright.ops.signatures import shape_attr
from graphwright.protos.graph_pb2 import AttrValue, NameAttrList
from graphwright.protos.tensor_pb2 import TensorProto, TensorShapeProto

_LIST, _STRING, _TENSOR = 1, 2, 8
_FIELDS: dict[type, str] = {
    str: "s",
    int: "i",
    float: "f",
    bool: "b",
    DType: "type",
    ShapeAttr: "shape",
    Tensor: "tensor",
    FunctionRef: "func",
}


def decode(data: Buffer) -> Any:
    """Decode an AttrValue from its bytes."""
    found = wire.fields(data)
    if len(found) == 1 and found[0][:2] == (_TENSOR, wire.DELIMITED):
        return tensors.decode(data[found[0][3] :])
    if len(found) == 1 and found[0][:2] == (_STRING, wire.DELIMITED):
        return str(data[found[0][3] :], "utf-8", "surrogateescape")
    if len(found) == 1 and found[0][:2] == (_LIST, wire.DELIMITED):  # As `_class` is.
        items = wire.fields(data, found[0][3])
        if all(item[:2] == (_STRING, wire.DELIMITED) for item in items):
            return tuple(str(data[at:stop], "utf-8", "surrogateescape") for *_, at, stop in items)
    proto = AttrValue.FromString(bytes(data))
    value = from_proto(proto)
    # Whatever we do not model, such as a named dimension or a newer field, is kept whole.
    if to_proto(value).ByteSize() != proto.ByteSize():
        return RawAttr(bytes(data))
    return value


def encode(value: Any) -> wire.Chunks:
    """Encode a value as an AttrValue."""
    if type(value) is Tensor:
        return wire.framed(_TENSOR, tensors.encode(value))
    return [to_proto(value).SerializeToString(deterministic=True)]


def from_proto(proto: AttrValue) -> Any:
    """Convert a parsed AttrValue."""
    kind = proto.WhichOneof("value")
    if kind is None:
        return RawAttr(proto.SerializeToString())
    if kind == "placeholder":
        return AttrParameter(proto.placeholder)
    if kind != "list":
        return _item(kind, getattr(proto, kind))
    for field, items in proto.list.ListFields():
        return tuple(_item(field.name, item) for item in items)
    return ()


def _item(kind: str, item: Any) -> Any:
    match kind:
        case "s":
            return item.decode(errors="surrogateescape")
        case "type":
            return dtypes.from_code(item)
        case "shape":
            return shape_attr(item)
        case "tensor":
            return tensors.decode(item.SerializeToString())
        case "func":
            bound = tuple((key, from_proto(item.attr[key])) for key in sorted(item.attr))
            return FunctionRef(item.name, bound)
    return item


def to_proto(value: Any) -> AttrValue:
    """Convert a value to an AttrValue message."""
    if type(value) is RawAttr:
        return AttrValue.FromString(value.encoded)
    if type(value) is AttrParameter:
        return AttrValue(placeholder=value.name)
    if type(value) is not tuple:
        return AttrValue(**{_FIELDS[type(value)]: _field_value(value)})
    items = {_FIELDS[type(value[0])]: list(map(_field_value, value))} if value else {}
    return AttrValue(list=AttrValue.ListValue(**items))


def _field_value(value: Any) -> Any:
    match value:
        case str():
            return value.encode(errors="surrogateescape")
        case DType():
            return value.code
        case ShapeAttr(None):
            return TensorShapeProto(unknown_rank=True)
        case ShapeAttr(dims):
            sizes = [-1 if size is None else size for size in dims or ()]
            return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in sizes])
        case Tensor():
            return TensorProto.FromString(b"".join(tensors.encode(value)))
        case FunctionRef():
            return NameAttrList(name=value.name, attr={k: to_proto(v) for k, v in value.attrs})
    return value
