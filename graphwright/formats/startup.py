"""What a loader does besides restoring variables: it picks a graph, and initializes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

from graphwright.formats.graph_def import explaining_damage
from graphwright.formats.model import Model, Part
from graphwright.formats.references import node_name
from graphwright.protos.saved_model_pb2 import AssetFileDef, MetaGraphDef, SignatureDef
from graphwright.support.errors import InputError, suggestion

DEFAULT_SIGNATURE = "serving_default"
INIT_SIGNATURE = "__saved_model_init_op"
MAIN_OP = "saved_model_main_op"
LEGACY_INIT_OP = "legacy_init_op"
TABLE_INITIALIZERS = "table_initializer"
ASSETS = "saved_model_assets"


def tagged(model: Model, tags: Sequence[str] = ()) -> Part:
    """Find the graph with exactly these tags; by default the only one, or that for serving."""
    wanted = {tag.strip() for text in tags for tag in text.split(",")} - {""}
    if not wanted and len(model.parts) == 1:
        return model.parts[0]
    for part in model.parts:
        if set(part.header.meta_info_def.tags) == (wanted or {"serve"}):
            return part
    offered = "; ".join(",".join(p.header.meta_info_def.tags) or "none" for p in model.parts)
    problem = f"no graph has the tags {','.join(sorted(wanted))}" if wanted else "give --tags"
    raise InputError(f"{model.origin}: {problem}. Its graphs have these tags: {offered}")


def signatures(header: MetaGraphDef) -> dict[str, SignatureDef]:
    """Return the signatures in order, without TensorFlow's own, whose names start with `__`."""
    return {key: each for key, each in sorted(header.signature_def.items()) if key[:2] != "__"}


def check_signature(key: str, offered: Collection[str]) -> None:
    """Raise an `InputError` unless the signature is among those offered."""
    if key not in offered:
        hint = suggestion(key, offered) or f" It has: {', '.join(offered) or 'none'}."
        raise InputError(f"there is no signature {key!r}.{hint}")


def listed(header: MetaGraphDef, collection: str) -> list[str]:
    """Name the nodes of a collection."""
    if collection not in header.collection_def:
        return []
    return list(map(node_name, header.collection_def[collection].node_list.value))


def main_ops(header: MetaGraphDef) -> list[str]:
    """Name the nodes that TensorFlow's loaders run."""
    if INIT_SIGNATURE in header.signature_def:
        outputs = header.signature_def[INIT_SIGNATURE].outputs
        return [node_name(outputs[key].name) for key in sorted(outputs)]
    return listed(header, MAIN_OP) or listed(header, LEGACY_INIT_OP)


def initializers(header: MetaGraphDef) -> list[str]:
    """Name the main op, which is expected to fill the tables; else the tables' initializers."""
    return main_ops(header) or listed(header, TABLE_INITIALIZERS)


def assets(header: MetaGraphDef) -> list[AssetFileDef]:
    """List the assets, from the header's field or else from its older collection."""
    if header.asset_file_def or ASSETS not in header.collection_def:
        return list(header.asset_file_def)
    packed = header.collection_def[ASSETS].any_list.value
    with explaining_damage():
        return [AssetFileDef.FromString(item.value) for item in packed]


def asset_path(folder: Path, asset: AssetFileDef) -> Path:
    """Locate an asset's file, which must lie within the SavedModel."""
    name = PurePath(asset.filename)
    if name.is_absolute() or ".." in name.parts:
        raise InputError(f"{folder}: the asset {asset.filename!r} lies outside the SavedModel")
    return folder / "assets" / name
