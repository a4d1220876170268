"""Reads a RewriterConfig from whatever form the user has it in."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from google.protobuf.message import DecodeError, Message

from graphwright import limits
from graphwright.errors import InputError
from graphwright.formats import config_fields, text
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

if TYPE_CHECKING:
    from graphwright.protos.session_config_pb2 import OptimizerOptions


class Config(NamedTuple):
    """The parts of a ConfigProto that bear on optimizing."""

    rewriter: RewriterConfig
    optimizer_options: OptimizerOptions | None = None


ConfigSource: TypeAlias = (
    str | os.PathLike[str] | bytes | Mapping[str, Any] | Message | Config | None
)

_INLINE = "the config"
_MODEL_FIELDS = frozenset(
    [
        "node",
        "library",
        "versions",
        "meta_info_def",
        "graph_def",
        "saved_model_schema_version",
        "meta_graphs",
    ]
)
_NOT_IN_A_PATH = re.compile(r"[\n{<#]|:(?![\\/])|^\s*$")


def read_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """New messages with the source's settings, then each `FIELD=VALUE` override applied."""
    config = _read(source)
    for override in overrides:
        config_fields.override(config.rewriter, override)
    return config


def _read(source: Any) -> Config:
    if source is None:
        return Config(RewriterConfig())
    if isinstance(source, Config):
        return _checked(*source, _INLINE)
    if isinstance(source, str) and _NOT_IN_A_PATH.search(source) and not _is_file(source):
        return _from_text(source.removeprefix("\ufeff"), _INLINE)
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_bytes(bytes(source), _INLINE)
    if isinstance(source, Mapping):
        return _from_mapping(source, _INLINE)
    kind = getattr(getattr(source, "DESCRIPTOR", None), "name", None)
    if kind in ("RewriterConfig", "ConfigProto", "GraphOptions") and not isinstance(source, type):
        return _extract(source, _INLINE)
    raise InputError(
        f"{_INLINE} must be a path, text, a dict, a RewriterConfig or a ConfigProto, "
        f"not {type(source).__name__}"
    )


def _is_file(name: str) -> bool:
    # Unlike pathlib's, this does not raise on a name that is too long.
    return os.path.isfile(name)  # noqa: PTH113


def _from_file(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        hint = " Give FIELD=VALUE to --set, or write FIELD: VALUE." if "=" in path.name else ""
        raise InputError(f"{path}: no such config file.{hint}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a config file") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{str(path)[:200]}: cannot be read: {cause}") from None
    return _from_bytes(data, str(path))


def _check_size(size: int, origin: str) -> None:
    if size > limits.MAX_CONFIG_BYTES:
        raise InputError(
            f"{origin}: is larger than the limit of {limits.MAX_CONFIG_BYTES // 2**20} MiB "
            "for a config. Is it a model?"
        )


def _from_bytes(data: bytes, origin: str) -> Config:
    _check_size(len(data), origin)
    content = text.decode(data)
    # A binary config that only sets the name scope can be all printable. "2" is that field's tag.
    if content is not None and not (data[:1] == b"2" and _exactly(RewriterConfig, data)):
        return _from_text(content, origin)
    if _is_binary_model(data):
        raise _model_error(origin)
    # Binary holds no names. Where both readings fit, the RewriterConfig is the likelier.
    message = _exactly(RewriterConfig, data)
    if message is None:
        message = _exactly(_session_types()[0], data)
    if message is None:
        raise InputError(f"{origin}: is not a RewriterConfig or a ConfigProto, or is damaged")
    return _extract(message, origin)


def _from_text(content: str, origin: str) -> Config:
    _check_size(len(content), origin)
    start = content.lstrip()
    if start.startswith("<"):
        raise InputError(f"{origin}: is an HTML or XML page, not a config")
    if re.match(r"version \S*git-lfs", start):
        raise InputError(f"{origin}: is a Git LFS pointer, not a config. Run `git lfs pull`.")
    if start.startswith(("{", "[")):
        return _from_mapping(_load_json(content, origin), origin)
    message = _blank_message(text.first_fields(content), origin)
    return _extract(text.parse(content, message, origin), origin)


def _load_json(content: str, origin: str) -> Mapping[str, Any]:
    import json

    try:
        loaded = json.loads(content)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{origin}: {place}: invalid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{origin}: the JSON nests too deeply or has a huge number") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{origin}: a JSON config must be an object, not a list")
    return loaded


def _from_mapping(settings: Mapping[str, Any], origin: str) -> Config:
    message = _blank_message([config_fields.snake_case(key) for key in settings], origin)
    config_fields.merge(settings, message, origin)
    return _extract(message, origin)


def _blank_message(names: Sequence[str], origin: str) -> Message:
    """Of the type that these top-level fields belong to."""
    if names and not any(name in RewriterConfig.DESCRIPTOR.fields_by_name for name in names):
        if _MODEL_FIELDS.intersection(names):
            raise _model_error(origin)
        for kind in _session_types():
            if any(name in kind.DESCRIPTOR.fields_by_name for name in names):
                return kind()
    return RewriterConfig()


def _session_types() -> tuple[type[Message], type[Message]]:
    from graphwright.protos import session_config_pb2

    return session_config_pb2.ConfigProto, session_config_pb2.GraphOptions


def _extract(message: Any, origin: str) -> Config:
    """A checked copy of the settings within a message, ours or TensorFlow's."""
    if message.DESCRIPTOR.name == "ConfigProto":
        message = message.graph_options
    if message.DESCRIPTOR.name == "GraphOptions":
        return _checked(message.rewrite_options, message.optimizer_options, origin)
    return _checked(message, None, origin)


def _checked(rewriter: Message, optimizer_options: Message | None, origin: str) -> Config:
    config = Config(_copy(RewriterConfig, rewriter, origin))
    if optimizer_options is None or not optimizer_options.ByteSize():
        return config
    from graphwright.protos.session_config_pb2 import OptimizerOptions

    return Config(config.rewriter, _copy(OptimizerOptions, optimizer_options, origin))


def _copy(kind: type[Message], message: Message, origin: str) -> Any:
    copy = _exactly(kind, message.SerializeToString())
    if copy is None:
        name = kind.DESCRIPTOR.name
        raise InputError(f"{origin}: sets a field that graphwright's {name} does not have")
    config_fields.check_enums(copy, origin)
    return copy


def _parsed(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def _exactly(kind: type[Message], data: bytes) -> Any:
    """The message if the type accounts for every byte, else None."""
    message = _parsed(kind, data)
    if message is None:
        return None
    size = len(message.SerializeToString())
    message.DiscardUnknownFields()
    return message if len(message.SerializeToString()) == size else None


def _is_binary_model(data: bytes) -> bool:
    from graphwright.protos.graph_pb2 import GraphDef
    from graphwright.protos.saved_model_pb2 import MetaGraphDef, SavedModel

    graphs = [_parsed(GraphDef, data)]
    if meta_graph := _parsed(MetaGraphDef, data):
        graphs.append(meta_graph.graph_def)
    if saved_model := _parsed(SavedModel, data):
        graphs += [meta_graph.graph_def for meta_graph in saved_model.meta_graphs]
    return any(node.op for graph in graphs if graph is not None for node in graph.node)


def _model_error(origin: str) -> InputError:
    return InputError(f"{origin}: is a model, not a config")
