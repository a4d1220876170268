"""Reads a RewriterConfig from whatever form the user has it in."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import DecodeError, Message

from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SavedModel
from graphwright.support import fields, limits, schema, text
from graphwright.support.errors import InputError

if TYPE_CHECKING:
    from graphwright.protos.session_config_pb2 import OptimizerOptions


class Config(NamedTuple):
    """The parts of a ConfigProto that bear on optimizing."""

    rewriter: RewriterConfig
    optimizer_options: OptimizerOptions | None = None


_INLINE = "the config"
_MODELS = GraphDef, MetaGraphDef, SavedModel
_NOT_IN_A_PATH = re.compile(r"[\n{<#]|:(?![\\/])|^\s*$")


def read_config(source: Any, overrides: Sequence[str] = ()) -> Config:
    """Copies a config from a path, text, bytes, a dict or a message, and applies overrides."""
    config = _read(source)
    for override in overrides:
        fields.override(config.rewriter, override)
    return config


def _read(source: Any) -> Config:
    if source is None:
        return Config(RewriterConfig())
    if isinstance(source, Config):
        return _checked(*source, _INLINE)
    # Unlike pathlib, os.path does not raise on a name that is too long.
    if isinstance(source, str) and _NOT_IN_A_PATH.search(source) and not os.path.isfile(source):  # noqa: PTH113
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


def _from_file(path: Path) -> Config:
    if "=" in path.name and not os.path.exists(path):  # noqa: PTH110
        hint = "Give FIELD=VALUE to --set, or write FIELD: VALUE."
        raise InputError(f"{str(path)[:200]}: no such config file. {hint}")
    return _from_bytes(text.read_settings(path, "config file"), str(path))


def _from_bytes(data: bytes, origin: str) -> Config:
    content = text.decode(data)
    # A short binary config can pass for UTF-16. One that only sets the name scope can be all
    # printable; "2" is that field's tag.
    if content is None or b"\0" in data or data[:1] == b"2":
        if _is_binary_model(data):
            raise _model_error(origin)
        # Binary holds no names. Where both readings fit, the RewriterConfig is the likelier.
        for kind in RewriterConfig, _session_types()[0]:
            if (message := _exactly(kind, data)) is not None:
                return _extract(message, origin)
    if content is None:
        raise InputError(
            f"{origin}: is not a RewriterConfig or a ConfigProto, or is damaged: "
            "it is no binary config, and has bytes that text cannot have"
        )
    return _from_text(content, origin)


def _from_text(content: str, origin: str) -> Config:
    text.check_size(len(content), limits.MAX_CONFIG_BYTES, origin, "a config. Is it a model?")
    text.check_not_failed_download(content, origin, "a config")
    if text.is_json(content):
        return _from_mapping(fields.load_json(content, origin), origin)
    message = _blank_message(text.first_fields(content), origin)
    return _extract(text.parse(content, message, origin), origin)


def _from_mapping(settings: Mapping[str, Any], origin: str) -> Config:
    message = _blank_message([fields.snake_case(key) for key in settings], origin)
    return _extract(fields.merge(settings, message, origin), origin)


def _blank_message(names: Sequence[str], origin: str) -> Message:
    """Makes an empty message of the type that has these top-level fields."""
    if names and not any(name in RewriterConfig.DESCRIPTOR.fields_by_name for name in names):
        if any(name in kind.DESCRIPTOR.fields_by_name for kind in _MODELS for name in names):
            raise _model_error(origin)
        for kind in _session_types():
            if any(name in kind.DESCRIPTOR.fields_by_name for name in names):
                return kind()
    return RewriterConfig()


def _session_types() -> tuple[type[Message], type[Message]]:
    from graphwright.protos import session_config_pb2

    return session_config_pb2.ConfigProto, session_config_pb2.GraphOptions


def _extract(message: Any, origin: str) -> Config:
    """Checks and copies the settings within a message, ours or TensorFlow's."""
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
    fields.check_enums(copy, origin)
    return copy


def _parsed(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def _exactly(kind: type[Message], data: bytes) -> Any:
    """Parses the bytes, or returns None unless the type accounts for all of them."""
    message = _parsed(kind, data)
    return None if message is None or schema.discard_unknown_fields(message) else message


def _is_binary_model(data: bytes) -> bool:
    graphs = [_parsed(GraphDef, data)]
    if meta_graph := _parsed(MetaGraphDef, data):
        graphs.append(meta_graph.graph_def)
    if saved_model := _parsed(SavedModel, data):
        graphs += [meta_graph.graph_def for meta_graph in saved_model.meta_graphs]
    return any(node.op for graph in graphs if graph is not None for node in graph.node)


def _model_error(origin: str) -> InputError:
    return InputError(f"{origin}: is a model, not a config")
