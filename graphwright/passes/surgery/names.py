"""Finds and rewrites the tensor names in a header's signatures."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from graphwright.formats import startup
from graphwright.protos.saved_model_pb2 import MetaGraphDef, TensorInfo
from graphwright.support.errors import InputError


def keyed(header: MetaGraphDef) -> Iterator[tuple[str, TensorInfo]]:
    """Yield the key and the tensor of each input and output of each signature."""
    for signature in startup.signatures(header).values():
        for side in signature.inputs, signature.outputs:
            yield from sorted(side.items())


def tensors_named(header: MetaGraphDef, name: str) -> list[str]:
    """Resolve a signature key to its tensors. Any other name is a tensor's own."""
    found = sorted({info.name for key, info in keyed(header) if key == name})
    if "" in found:
        raise InputError(f"{name!r} is made of several tensors; name them one by one")
    return found or [name]


def tensor_named(header: MetaGraphDef, name: str) -> str:
    """Resolve a name to one tensor. Where signatures disagree, the default one decides."""
    found = tensors_named(header, name)
    if len(found) > 1 and (default := header.signature_def.get(startup.DEFAULT_SIGNATURE)):
        sides = default.inputs, default.outputs
        found = [side[name].name for side in sides if name in side] or found
    if len(found) > 1:
        raise InputError(
            f"{name!r} is the key of both {found[0]} and {found[1]}; "
            "name the tensor, or choose one --signature"
        )
    return found[0]


def respell(info: TensorInfo, spelling: Callable[[str], str]) -> None:
    """Rename a signature's tensor, or all components of a composite one."""
    if info.name:
        info.name = spelling(info.name)
    for field, name in info.coo_sparse.ListFields():
        setattr(info.coo_sparse, field.name, spelling(name))
    for component in info.composite_tensor.components:
        respell(component, spelling)
