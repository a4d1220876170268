"""The signature of every op that TensorFlow registers. Each is parsed when first needed."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from graphwright.ir import Argument, FunctionRef, ShapeAttr, Signature, dtypes
from graphwright.protos.graph_pb2 import AttrValue, OpDef
from graphwright.protos.tensor_pb2 import TensorShapeProto


@functools.cache
def _lines() -> dict[str, str]:
    text = Path(__file__).with_name("signatures.pbtxt").read_text(encoding="utf-8")
    return {line.split('"', 2)[1]: line for line in text.splitlines() if line.startswith("op ")}


def names() -> list[str]:
    """List the ops that TensorFlow registers."""
    return list(_lines())


def op_def(name: str) -> OpDef | None:
    """Parse the OpDef of an op, if there is one of this name."""
    line = _lines().get(name)
    return text_format.Parse(line.removeprefix("op {")[:-1], OpDef()) if line else None


def signature(name: str) -> Signature | None:
    """Find the signature of an op, if there is one of this name."""
    return _registered(name) if name in _lines() else None


@functools.cache
def _registered(name: str) -> Signature:
    definition = op_def(name)
    assert definition is not None
    return from_op_def(definition)


def from_op_def(op: OpDef) -> Signature:
    """Convert an OpDef."""
    restricted = (a for a in op.attr if a.allowed_values.HasField("list"))
    return Signature(
        name=op.name,
        inputs=tuple(map(_argument, op.input_arg)),
        outputs=tuple(map(_argument, op.output_arg)),
        attr_kinds={attr.name: attr.type for attr in op.attr},
        defaults={a.name: _plain(a.default_value) for a in op.attr if a.HasField("default_value")},
        allowed={a.name: _plain(a.allowed_values) for a in restricted},
        minimums={a.name: a.minimum for a in op.attr if a.has_minimum},
        is_stateful=op.is_stateful,
    )


def _argument(arg: OpDef.ArgDef) -> Argument:
    dtype = dtypes.from_code(arg.type) if arg.type else None
    return Argument(arg.name, dtype, arg.type_attr, arg.number_attr, arg.type_list_attr, arg.is_ref)


def shape_attr(shape: TensorShapeProto) -> ShapeAttr:
    """Convert a TensorShapeProto."""
    dims = tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)
    return ShapeAttr(None if shape.unknown_rank else dims)


def _plain(value: AttrValue) -> Any:
    """A default or a list of allowed values. No rule reads the rare default that is a tensor."""
    convert: dict[str, Any] = {
        "s": lambda s: s.decode(errors="surrogateescape"),
        "type": dtypes.from_code,
        "shape": shape_attr,
        "func": lambda function: FunctionRef(function.name),
        "tensor": lambda _: None,
    }
    for field, content in value.ListFields():
        if field.name != "list":
            return convert.get(field.name, lambda x: x)(content)
        for kind, items in content.ListFields():
            return tuple(map(convert.get(kind.name, lambda x: x), items))
    return ()
