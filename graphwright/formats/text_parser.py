"""Translates protobuf's text format to its binary format, which protobuf then reads natively.

Protobuf's own Python parser is slower, quotes whole lines in its errors, and resolves the types
in Any fields differently once TensorFlow is imported.
"""

from __future__ import annotations

import functools
import math
import re
import struct
from typing import Any, NamedTuple, NoReturn

from google.protobuf.descriptor import FieldDescriptor

from graphwright import limits
from graphwright.errors import InputError
from graphwright.formats import schema

TOKEN = re.compile(
    r"""\s*+(?:\#[^\n]*+\s*+)*+
    (   [\w.+-]++
    |   "[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"
    |   '[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'
    |   .
    |   \Z
    )""",
    re.VERBOSE | re.ASCII,
)

_CLOSERS = {"{": "}", "<": ">"}
_QUOTES = ('"', "'")
_BOOLS = {"true": 1, "True": 1, "t": 1, "1": 1, "false": 0, "False": 0, "f": 0, "0": 0}
_INTEGER = re.compile(r"-?(?:0[xX][0-9a-fA-F]{1,32}|(0[0-7]{1,32})|[1-9][0-9]{0,32}|0)")
_RANGES = {
    FieldDescriptor.CPPTYPE_ENUM: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT32: range(-(2**31), 2**31),
    FieldDescriptor.CPPTYPE_INT64: range(-(2**63), 2**63),
    FieldDescriptor.CPPTYPE_UINT32: range(2**32),
    FieldDescriptor.CPPTYPE_UINT64: range(2**64),
}
_WIRE_TYPES = {
    FieldDescriptor.TYPE_DOUBLE: 1,
    FieldDescriptor.TYPE_FIXED64: 1,
    FieldDescriptor.TYPE_BYTES: 2,
    FieldDescriptor.TYPE_MESSAGE: 2,
    FieldDescriptor.TYPE_STRING: 2,
    FieldDescriptor.TYPE_FLOAT: 5,
}
_ESCAPES_AS_IN_PYTHON = re.compile(rb"""(?:[^\\]++|\\[0-3][0-7][0-7]|\\[abfnrtv\\'"])*+""")
_ESCAPE = re.compile(
    rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]{1,2})|(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))"
)
_NAMED_ESCAPES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_EXCERPT = 30


class _Field(NamedTuple):
    descriptor: Any
    type: int
    tag: bytes
    slot: str | None
    """What may be set only once: the field or its oneof. None for a repeated field."""


@functools.cache
def _fields(message: Any) -> dict[str, _Field]:
    return {
        field.name: _Field(
            field,
            field.type,
            _varint(field.number << 3 | _WIRE_TYPES.get(field.type, 0)),
            None if schema.is_repeated(field) else (field.containing_oneof or field).name,
        )
        for field in message.fields
    }


class Parser:
    def __init__(self, text: str, origin: str) -> None:
        self._text = text
        self._origin = origin
        self._matches = TOKEN.finditer(text)
        self._match = next(self._matches)
        self._token = self._match[1]

    def encode(self, message: Any) -> bytes:
        """The whole text in binary form, as a message of this descriptor."""
        return self._body(message, closer="", depth=0)

    def _advance(self) -> None:
        self._match = match = next(self._matches)
        self._token = match[1]

    def _accept(self, token: str) -> bool:
        found = self._token == token
        if found:
            self._advance()
        return found

    def _body(self, message: Any, closer: str, depth: int) -> bytes:
        fields = _fields(message)
        parts: list[bytes] = []
        filled: dict[str, str] = {}
        while (name := self._token) != closer:
            field = fields.get(name)
            if field is not None:
                if field.slot:
                    self._fill(filled, field.slot)
                self._advance()
                self._values(field, parts, depth)
            elif name == "[" and message.full_name == "google.protobuf.Any":
                self._expanded_any(fields, parts, depth)
            elif name.isidentifier():
                self._fail(schema.no_such_field(message, name))
            else:
                self._expected(f"a field name or {closer!r}" if closer else "a field name")
            if self._token in (",", ";"):
                self._advance()
        return b"".join(parts)

    def _fill(self, filled: dict[str, str], slot: str) -> None:
        name = self._token
        if slot in filled:
            clash = "is given twice" if filled[slot] == name else f"excludes {filled[slot]!r}"
            self._fail(f"the field {name!r} {clash}.")
        filled[slot] = name

    def _values(self, field: _Field, parts: list[bytes], depth: int) -> None:
        if not self._accept(":") and field.type != FieldDescriptor.TYPE_MESSAGE:
            self._expected("':'")
        if field.slot or not self._accept("["):
            parts += field.tag, self._value(field, depth)
        elif not self._accept("]"):
            parts += field.tag, self._value(field, depth)
            while self._accept(","):
                parts += field.tag, self._value(field, depth)
            if not self._accept("]"):
                self._expected("',' or ']'")

    def _value(self, field: _Field, depth: int) -> bytes:
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            return _sized(self._nested(field.descriptor.message_type, depth))
        if field.type in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES):
            return _sized(self._string(utf8=field.type == FieldDescriptor.TYPE_STRING))
        if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
            encoded = self._real("<f" if field.type == FieldDescriptor.TYPE_FLOAT else "<d")
        elif field.type == FieldDescriptor.TYPE_FIXED64:
            encoded = struct.pack("<Q", self._integer(field.descriptor))
        else:
            encoded = _varint(self._integer(field.descriptor) % 2**64)
        self._advance()
        return encoded

    def _nested(self, message: Any, depth: int) -> bytes:
        closer = _CLOSERS.get(self._token) or self._expected("'{'")
        if depth == limits.MAX_NESTING:
            self._fail(f"messages are nested deeper than the limit of {limits.MAX_NESTING}.")
        self._advance()
        body = self._body(message, closer, depth + 1)
        self._advance()
        return body

    def _expanded_any(self, fields: dict[str, _Field], parts: list[bytes], depth: int) -> None:
        start = self._match
        self._advance()
        url = ""
        while not self._accept("]"):
            if not self._token or len(url) > 1000:
                self._fail("the type name has no closing ']'.", start)
            url += self._token
            self._advance()
        name = url.rpartition("/")[2]
        message = schema.packed_type(name)
        if message is None:
            self._fail(
                f"the type {schema.brief(name)} is unknown, so its text cannot be read; "
                "in the binary format it would pass through.",
                start,
            )
        self._accept(":")
        parts += fields["type_url"].tag, _sized(url.encode(errors="replace"))
        parts += fields["value"].tag, _sized(self._nested(message, depth))

    def _string(self, utf8: bool) -> bytes:
        start = self._match
        pieces = []
        while self._token.startswith(_QUOTES):
            if len(self._token) == 1:
                self._fail("the string has no closing quote.")
            try:
                pieces.append(_unescape(self._token[1:-1].encode(errors="surrogateescape")))
            except (KeyError, ValueError):
                self._fail("the string has an invalid escape sequence.")
            self._advance()
        if not pieces:
            self._expected("a quoted string")
        content = b"".join(pieces)
        if utf8 and not content.isascii():
            try:
                content.decode()
            except UnicodeDecodeError:
                self._fail("the string is not valid UTF-8.", start)
        return content

    def _real(self, layout: str) -> bytes:
        token = self._token
        try:
            number = float(token if token.lower().endswith("inf") else re.sub("[fF]$", "", token))
        except ValueError:
            self._expected("a number")
        try:
            return struct.pack(layout, number)
        except OverflowError:
            return struct.pack(layout, math.copysign(math.inf, number))

    def _integer(self, field: Any) -> int:
        token = self._token
        if field.type == FieldDescriptor.TYPE_BOOL:
            return _BOOLS[token] if token in _BOOLS else self._expected("true or false")
        if field.enum_type is not None and token.isidentifier():
            value = field.enum_type.values_by_name.get(token)
            return int(value.number) if value else self._fail(schema.no_such_value(field, token))
        match = _INTEGER.fullmatch(token)
        if match is None:
            self._expected("a name without quotes" if field.enum_type else "an integer")
        number = int(token, 8 if match[1] else 0)
        if number not in _RANGES[field.cpp_type]:
            self._fail(f"{token} is out of range for {field.name!r}.")
        return number

    def _expected(self, what: str) -> NoReturn:
        found = schema.brief(self._token) if self._token else "the end of the text"
        self._fail(f"expected {what}, but found {found}.")

    def _fail(self, cause: str, at: re.Match[str] | None = None) -> NoReturn:
        text, offset = self._text, (at or self._match).start(1)
        line = text.count("\n", 0, offset) + 1
        line_start = text.rfind("\n", 0, offset) + 1
        before = text[max(line_start, offset - _EXCERPT) : offset]
        after = text[offset : offset + _EXCERPT].partition("\n")[0]
        excerpt = "".join(c if c.isprintable() else " " for c in before + after).strip()
        place = f"{self._origin}: line {line}, column {offset - line_start + 1}"
        raise InputError(f"{place}: {cause}" + (f" Near: {excerpt}" if excerpt else ""))


def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)


def _sized(content: bytes) -> bytes:
    return _varint(len(content)) + content


def _unescape(literal: bytes) -> bytes:
    if b"\\" not in literal:
        return literal
    if _ESCAPES_AS_IN_PYTHON.fullmatch(literal):  # Weights are megabytes of these.
        return literal.decode("unicode_escape").encode("latin-1")
    return _ESCAPE.sub(_unescape_one, literal)


def _unescape_one(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, code_point, named = match.groups()
    if code_point:
        return match[0].decode("unicode_escape").encode()
    if named:
        return bytes([_NAMED_ESCAPES[named[0]]])
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
