"""Sets a message's fields from `FIELD=VALUE` overrides, dicts and JSON."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from graphwright.support import schema, text
from graphwright.support.errors import InputError

M = TypeVar("M", bound=Message)

_TRUE, _FALSE = ("true", "on", "yes", "1"), ("false", "off", "no", "0")


def snake_case(key: object) -> str:
    """Converts a JSON name such as `minGraphNodes` to its field name, `min_graph_nodes`."""
    return re.sub(r"(?<=[a-z0-9])[A-Z]", lambda capital: "_" + capital[0].lower(), str(key))


def override(config: Message, setting: str) -> None:
    """Replaces one field. A list is comma-separated, and a message is text in braces."""
    origin = f"--set {schema.brief(setting)}"
    path, equals, value = (part.strip() for part in setting.partition("="))
    if not equals:
        raise InputError(f"{origin}: expected FIELD=VALUE, such as constant_folding=OFF")
    *parents, name = path.split(".")
    message: Any = config
    for parent in parents:
        field = _field(message.DESCRIPTOR, parent, origin)
        if field.message_type is None or schema.is_repeated(field):
            raise InputError(f"{origin}: {parent!r} can only be set as a whole")
        message = getattr(message, field.name)
    field = _field(message.DESCRIPTOR, name, origin)
    message.ClearField(field.name)
    if field.message_type is not None:
        if not value.startswith(("{", "[")):
            example = "{" + field.message_type.fields[0].name + ": ...}"
            raise InputError(f"{origin}: {name!r} takes fields in braces, such as {example}")
        text.parse(f"{field.name}:{value}", message, origin)
        check_enums(getattr(message, field.name), origin)
        return
    try:
        if schema.is_repeated(field):
            getattr(message, field.name).extend(filter(None, map(str.strip, value.split(","))))
        else:
            setattr(message, field.name, _scalar(field, value, origin))
    except ValueError:
        kind = "UTF-8 text" if field.type == FieldDescriptor.TYPE_STRING else "an integer in range"
        raise InputError(f"{origin}: {name!r} takes {kind}") from None


def check_enums(message: object, origin: str) -> None:
    """Raises if an enum field holds a number without a name, which protobuf allows."""
    for field, value in message.ListFields() if isinstance(message, Message) else ():
        if field.enum_type is not None and value not in field.enum_type.values_by_number:
            raise _no_such_value(field, str(value), origin)
        check_enums(value, origin)


def load_json(content: str, origin: str) -> dict[str, Any]:
    """Parses a JSON object, and refuses a repeated key."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise InputError(f"{origin}: the key {key!r} is given twice in one object")
        return dict(pairs)

    try:
        loaded = json.loads(content, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{origin}: {place}: invalid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{origin}: the JSON nests too deeply or has a huge number") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{origin}: the JSON must be an object, not a list")
    return loaded


def merge(settings: Mapping[str, Any], message: M, origin: str) -> M:
    """Merges a dict in protobuf's JSON form into the message."""
    from google.protobuf import json_format

    try:
        return json_format.ParseDict(_canonical(settings, message.DESCRIPTOR, origin), message)
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{origin}: {str(error).splitlines()[0][:300]}") from None
    except RecursionError:
        raise InputError(f"{origin}: is nested too deeply") from None


def _canonical(settings: Any, message: Any, origin: str) -> dict[str, Any]:
    """Checks and normalizes the dict's names, since protobuf's own errors suggest nothing."""
    if not isinstance(settings, Mapping):
        raise InputError(f"{origin}: expected the fields of {message.name} as a mapping")
    canonical = {}
    for key, value in settings.items():
        field = _field(message, key, origin)
        if value is None or schema.is_map(field):
            canonical[field.name] = value
        elif not schema.is_repeated(field):
            canonical[field.name] = _canonical_value(field, value, origin)
        elif isinstance(value, list | tuple):
            canonical[field.name] = [_canonical_value(field, item, origin) for item in value]
        else:
            raise InputError(f"{origin}: {field.name!r} takes a list")
    return canonical


def _canonical_value(field: Any, value: Any, origin: str) -> Any:
    if field.message_type is not None:
        return _canonical(value, field.message_type, origin)
    return value if field.enum_type is None else _enum_number(field, str(value), origin)


def _field(message: Any, key: object, origin: str) -> Any:
    name = snake_case(key)
    for field in message.fields:
        if field.name == name:
            return field
    raise InputError(f"{origin}: {schema.no_such_field(message, name)}")


def _scalar(field: Any, word: str, origin: str) -> int | str:
    if field.enum_type is not None:
        return _enum_number(field, word, origin)
    if field.type == FieldDescriptor.TYPE_BOOL:
        if word.lower() not in _TRUE + _FALSE:
            raise InputError(f"{origin}: {field.name!r} takes true or false")
        return word.lower() in _TRUE
    return word if field.type == FieldDescriptor.TYPE_STRING else int(word)


def _enum_number(field: Any, word: str, origin: str) -> int:
    # Protobuf would read False as 0, which is DEFAULT and so usually on.
    name = {"TRUE": "ON", "FALSE": "OFF"}.get(word.upper(), word.upper())
    for value in field.enum_type.values:
        if name in (value.name, str(value.number)):
            return int(value.number)
    raise _no_such_value(field, word, origin)


def _no_such_value(field: Any, word: str, origin: str) -> InputError:
    return InputError(f"{origin}: {schema.no_such_value(field.enum_type, word, field.name)}")
