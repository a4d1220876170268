"""The options as the message that the service and job files use."""

from __future__ import annotations

from typing import Any

from graphwright.errors import InputError
from graphwright.formats.config import Config
from graphwright.options import Options
from graphwright.protos import options_pb2
from graphwright.settings import arguments, notation
from graphwright.settings.table import SETTINGS, Form, Setting


def options_to_proto(options: Options) -> options_pb2.Options:
    """Every field is set, so the message means the same to a reader with other defaults."""
    fields = {s.field: _written(s, getattr(options, s.name)) for s in SETTINGS.values()}
    try:
        return options_pb2.Options(
            config=options.config, optimizer_options=options.optimizer_options, **fields
        )
    except ValueError:
        raise InputError("the names in the options must be valid UTF-8") from None


def _written(setting: Setting, value: Any) -> Any:
    if setting.form is Form.PAIRS:
        return [notation.spell_pair(*entry) for entry in value.items()]
    return min(value, 2**63 - 1) if setting.form is Form.SIZE and value is not None else value


def options_from_proto(message: options_pb2.Options) -> Options:
    """Raises `InputError` for whatever the command would refuse. Opens no file."""
    stated = {field.name: value for field, value in message.ListFields()}
    given = {s.name: _read(s, stated[s.field]) for s in SETTINGS.values() if s.field in stated}
    options = arguments.options_of(Config(message.config, message.optimizer_options), given)
    known = options_pb2.Options()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    if known.SerializeToString(deterministic=True) != message.SerializeToString(deterministic=True):
        raise InputError("the options set a field that this version of graphwright does not have")
    return options


def _read(setting: Setting, value: Any) -> Any:
    try:
        return dict(map(setting.parse_pair, value)) if setting.form is Form.PAIRS else value
    except InputError as error:
        raise InputError(f"the {setting.field} {error}") from None
