"""Protobuf's text format: telling it from binary, reading it and writing it."""

from __future__ import annotations

import codecs
import re
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from graphwright import limits
from graphwright.errors import InputError
from graphwright.formats.text_parser import TOKEN, Parser
from graphwright.formats.text_printer import render

__all__ = ["decode", "first_fields", "parse", "render"]

M = TypeVar("M", bound=Message)

_PREFIX_BYTES = 2**16
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Starts with UTF-16's mark, so it comes first.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FIRST_FIELDS = 8
_FIRST_TOKENS = 2000


def decode(data: bytes | memoryview) -> str | None:
    """The text with plain newlines, or None if the bytes are binary."""
    prefix = bytes(data[:_PREFIX_BYTES])
    encoding = _encoding(prefix)
    if _CONTROL_CHARACTER.search(prefix.decode(encoding, "replace")):
        return None
    try:
        # A byte that is not UTF-8 does no harm in a comment, and keeps its value in a literal.
        text = str(data, encoding, "surrogateescape" if encoding == "utf-8-sig" else "strict")
    except UnicodeDecodeError:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _encoding(prefix: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if prefix.startswith(mark):
            return encoding
    # In UTF-16 that is mostly ASCII, every other byte is zero. So it is in a few empty messages.
    if len(prefix) >= 8:
        for high_bytes, encoding in (prefix[1::2], "utf-16-le"), (prefix[::2], "utf-16-be"):
            if high_bytes[0] == 0 and 2 * high_bytes.count(0) > len(high_bytes):
                return encoding
    return "utf-8-sig"


def first_fields(text: str) -> list[str]:
    """The names of the first few top-level fields. Reads only the start of the text."""
    names: list[str] = []
    depth = 0
    previous = ""
    for count, match in enumerate(TOKEN.finditer(text)):
        if count == _FIRST_TOKENS or len(names) == _FIRST_FIELDS:
            break
        token = match[1]
        if depth == 0 and token in (":", "{", "<") and previous.isidentifier():
            names.append(previous)
        depth += (token in ("{", "<", "[")) - (token in ("}", ">", "]"))
        previous = token
    return names


def parse(text: str, message: M, origin: str) -> M:
    """Merge the text into the message. Errors start with `origin`."""
    if len(text) > limits.MAX_TEXT_BYTES:
        raise InputError(
            f"{origin}: is larger than the limit of {limits.MAX_TEXT_BYTES // 2**20} MiB "
            "for text; use the binary format"
        )
    encoded = Parser(text, origin).encode(message.DESCRIPTOR)
    try:
        message.MergeFromString(encoded)
    except DecodeError as error:
        raise InputError(f"{origin}: protobuf refuses the message: {error}") from None
    return message
