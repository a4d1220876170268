"""The places where a header names tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from graphwright.errors import InputError
from graphwright.formats import startup
from graphwright.protos.saved_model_pb2 import MetaGraphDef, TensorInfo


def keyed(header: MetaGraphDef) -> Iterator[tuple[str, TensorInfo]]:
    """Each input and output of each signature."""
    for signature in startup.signatures(header).values():
        for side in signature.inputs, signature.outputs:
            yield from sorted(side.items())


def tensor_named(header: MetaGraphDef, name: str) -> str:
    """What a user means by a name: a signature's input or output of that key, else that tensor."""
    found = sorted({info.name for key, info in keyed(header) if key == name})
    if len(found) > 1:
        raise InputError(
            f"{name!r} is {' in one signature and '.join(found[:2])} in another; "
            "name the tensor, or choose one --signature"
        )
    if found == [""]:
        raise InputError(f"{name!r} is made of several tensors; name them one by one")
    return found[0] if found else name


def respell(info: TensorInfo, spelling: Callable[[str], str]) -> None:
    if info.name:
        info.name = spelling(info.name)
    for field, name in info.coo_sparse.ListFields():
        setattr(info.coo_sparse, field.name, spelling(name))
    for component in info.composite_tensor.components:
        respell(component, spelling)
