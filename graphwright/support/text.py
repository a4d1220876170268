"""Decodes text files, and reads and prints protobuf's text format with `text_format`."""

from __future__ import annotations

import contextlib
import importlib
import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf import descriptor_pool, symbol_database, text_format
from google.protobuf.message import Message

from graphwright.support import limits, schema
from graphwright.support.errors import InputError

M = TypeVar("M", bound=Message)

_BINARY = re.compile(r"[\x00-\x08\x0e-\x1f]|\A[^#][^\x00-\x7f]")
"""A control character, or a start that shows a binary message misread as UTF-16."""
_PREFIX_LENGTHS = 2**8, 2**16
"""Nearly every binary file shows in the short one."""
_FIRST_FIELDS, _FIRST_TOKENS = 8, 2000
_EXCERPT, _LONGEST_CAUSE = 30, 140
_OUR_PACKAGE, _TENSORFLOW_PACKAGE = "graphwright.tf.", "tensorflow."

_FLOAT32_MAX = (2 - 2**-23) * 2**127
_LITERAL = r""" "(?:[^"\\\n]++|\\.)*+" | '(?:[^'\\\n]++|\\.)*+' """
_COMMENT_OR_UNCLOSED = r"""["'\#].*+"""
_BRACE = re.compile(rf"""(?:[^{{}}<>"'\#]++|{_LITERAL}|{_COMMENT_OR_UNCLOSED})*+(.?)""", re.VERBOSE)
_LEXEME = re.compile(
    rf"""(?P<literal>{_LITERAL}) | {_COMMENT_OR_UNCLOSED}
    | (?P<float32_max> \b3\.402823(?:5|47)e\+38 )
    | \b(?:double_val|dcomplex_val|float64_value) \s*:\s* (?:\[[^\]]*+|[\w.+-]++)""",
    re.VERBOSE,
)
_UNPORTABLE_ESCAPE = re.compile(
    r"""\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[4-7][0-7]{2}|[^0-7xabfnrtv'"])|[\udc80-\udcff]"""
)
_RESPELLINGS = {"\\\\": "\\\\", "\\?": "?", "\\X": "\\x"}
_LITERAL_PIECE = re.compile(r".{1000,}?[^\\](?=\\)|.+")


def read_settings(path: Path, noun: str, limit: int = limits.MAX_CONFIG_BYTES) -> bytes:
    """Reads a file of settings, which errors call a `noun`, and refuses one above the limit."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such {noun}") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a {noun}") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"{str(path)[:200]}: cannot be read: {cause}") from None
    check_size(len(data), limit, str(path), f"a {noun}. Is it a model?")
    return data


def check_size(size: int, limit: int, origin: str, what: str) -> None:
    """Raises if the size exceeds the limit for `what`, which ends the message."""
    if size > limit:
        raise InputError(f"{origin}: is larger than the limit of {limit // 2**20} MiB for {what}")


def decode(data: bytes | memoryview) -> str | None:
    """Returns the bytes as text with plain newlines, or None if they are binary."""
    encoding = json.detect_encoding(bytes(data[:4]))
    if any(_BINARY.search(str(data[:length], encoding, "ignore")) for length in _PREFIX_LENGTHS):
        return None
    try:
        # A byte that is not UTF-8 does no harm in a comment, and keeps its value in a literal.
        return io.StringIO(str(data, encoding, "surrogateescape"), newline=None).read()
    except UnicodeDecodeError:
        return None


def check_not_failed_download(text: str, origin: str, expected: str) -> None:
    """Raises if the text is a web page or a Git LFS pointer in place of the `expected` file."""
    if re.match(r"\s*<", text):
        cause = f"it is an HTML or XML page, not {expected}; the download probably failed"
        raise InputError(f"{origin}: {cause}")
    if re.match(r"\s*version \S*git-lfs", text):
        raise InputError(f"{origin}: it is a Git LFS pointer, not {expected}; run `git lfs pull`")


def is_json(text: str) -> bool:
    """Tells JSON from the text format, which never starts with a bracket."""
    return re.match(r"\s*[{\[]", text) is not None


def tokens(text: str) -> Iterator[tuple[int, str]]:
    """Yields each token of the text format, or of JSON, after its line number."""
    for number, line in enumerate(io.StringIO(text), 1):
        tokenizer: Any = text_format.Tokenizer([_portable(line.rstrip("\n"))])
        while not tokenizer.AtEnd():
            yield number, tokenizer.token
            tokenizer.NextToken()


def first_fields(text: str) -> list[str]:
    """Lists the names of the first few top-level fields, reading only the start of the text."""
    names, depth = [], 0
    for (_, name), (_, token) in itertools.pairwise(itertools.islice(tokens(text), _FIRST_TOKENS)):
        if depth == 0 and token in (":", "{", "<") and name.isidentifier():
            names.append(name)
        depth += (token in ("{", "<", "[")) - (token in ("}", ">", "]"))
    return names[:_FIRST_FIELDS]


def parse(text: str, message: M, origin: str) -> M:
    """Merges the text into the message. Errors start with `origin` and the line."""
    check_size(len(text), limits.MAX_TEXT_BYTES, origin, "text; use the binary format")
    _check_nesting(text, origin)
    lines = text.split("\n")
    unread = iter(lines)
    pool: Any = _AnyTypes()
    try:
        text_format.ParseLines(map(_portable, unread), message, descriptor_pool=pool)  # type: ignore[attr-defined]
    except (text_format.ParseError, InputError, ValueError, TypeError) as error:
        last_read = len(lines) - sum(1 for _ in unread)
        raise InputError(f"{origin}: {_explained(error, lines, last_read)}") from None
    _repack(message, pool.found)
    return message


def _check_nesting(text: str, origin: str) -> None:
    depth = 0
    for match in _BRACE.finditer(text):
        depth += (match[1] in ("{", "<")) - (match[1] in ("}", ">"))
        if depth > limits.MAX_NESTING:
            line = text.count("\n", 0, match.end()) + 1
            cause = f"messages are nested deeper than the limit of {limits.MAX_NESTING}"
            raise InputError(f"{origin}: line {line}: {cause}")


def _portable(line: str) -> str:
    """Respells what `text_format` would misread under some protobuf version, or read slowly."""
    is_plain = line.isascii() and "\\" not in line and "e+38" not in line
    return line if is_plain else _LEXEME.sub(_portable_lexeme, line)


def _portable_lexeme(match: re.Match[str]) -> str:
    if match["float32_max"]:  # Rounded up as it is printed, 3.20 would read it as infinity.
        return repr(_FLOAT32_MAX)
    if not (literal := match["literal"]):
        return match[0]
    # The tokenizer holds 400 bytes for each escape of a literal, and weights have millions.
    # Adjacent literals are concatenated.
    pieces = _LITERAL_PIECE.findall(_UNPORTABLE_ESCAPE.sub(_portable_escape, literal))
    return (literal[0] * 2).join(pieces)


def _portable_escape(match: re.Match[str]) -> str:
    if (escape := match[0]) in _RESPELLINGS:
        return _RESPELLINGS[escape]
    if len(escape) == 1 or escape[1] in "uU":
        with contextlib.suppress(ValueError, OverflowError):
            character = escape if len(escape) == 1 else chr(int(escape[2:], 16))
            return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))
    return "\\N"  # The escape is invalid. Every version refuses this one, and gives its place.


class _AnyTypes:
    """A descriptor pool for expanded Any fields, which finds our copies of TensorFlow's types."""

    def __init__(self) -> None:
        self.found: set[str] = set()

    def FindMessageTypeByName(self, name: str) -> Any:
        importlib.import_module("graphwright.protos.session_config_pb2")
        ours = name.replace(_TENSORFLOW_PACKAGE, _OUR_PACKAGE, 1)
        try:
            descriptor = descriptor_pool.Default().FindMessageTypeByName(ours)
        except KeyError:
            raise InputError(
                f"the type {schema.brief(name)} is unknown, so its text cannot be read; "
                "in the binary format it would pass through."
            ) from None
        self.found.add(ours)
        return descriptor


def _repack(message: Any, types: set[str]) -> None:
    """Gives the Any fields of these types TensorFlow's type URL, and deterministic bytes."""
    if not types or not isinstance(message, Message):
        return
    packed: Any = message
    if message.DESCRIPTOR.name == "Any" and packed.TypeName() in types:
        content = symbol_database.Default().GetSymbol(packed.TypeName()).FromString(packed.value)
        _repack(content, types)
        packed.value = content.SerializeToString(deterministic=True)
        packed.type_url = packed.type_url.replace(_OUR_PACKAGE, _TENSORFLOW_PACKAGE)
    for field, value in message.ListFields():
        for item in value.values() if schema.is_map(field) else _items(field, value):
            _repack(item, types)


def _explained(error: Exception, lines: list[str], last_read: int) -> str:
    """Rewords a parser's error, which would quote the whole line and suggest nothing."""
    place = re.match(r"(\d+):(\d+) : ", cause := str(error))
    if place is None:
        return f"line {last_read}: {cause[: 2 * _LONGEST_CAUSE]}"
    number, column = map(int, place.groups())
    line = lines[number - 1]
    cause = cause[place.end() :].removeprefix(f"'{_portable(line)}': ").removeprefix("'': ")
    pool = descriptor_pool.Default()
    if found := re.match(r'Message type "(.*?)" has no field named "(.*)"', cause):
        cause = schema.no_such_field(pool.FindMessageTypeByName(found[1]), found[2])
    elif found := re.match(r"""Enum type "(.*?)" has no value named (["']?)(.*)\2\.""", cause):
        cause = schema.no_such_value(pool.FindEnumTypeByName(found[1]), found[3])
        cause = "Expected a name without quotes." if found[2] else cause
    elif cause.startswith("'unicodeescape'"):
        cause = "The string has an invalid escape sequence."
    else:
        cause = re.sub(r"graphwright\.\w+\.", "", cause[:_LONGEST_CAUSE]).rstrip(".") + "."
    near = line[max(0, column - 1 - _EXCERPT) : column - 1 + _EXCERPT].strip()
    explained = f"line {number}, column {column}: {cause}" + (f" Near: {near}" if near else "")
    return "".join(c if c.isprintable() else " " for c in explained)


def render(message: Message) -> str:
    """Prints a message's known fields as ASCII, with maps sorted and Any fields packed."""
    return text_format.MessageToString(
        message,
        as_utf8=False,
        descriptor_pool=descriptor_pool.DescriptorPool(),
        message_formatter=_with_exact_floats,
    )


def _with_exact_floats(message: Message, indent: int, _: bool) -> str | None:
    """Prints a message that holds a float which `text_format` would not print exactly."""
    fields = message.ListFields()
    floats = (x for field, v in fields if schema.is_real(field) for x in _items(field, v))
    if not any(map(_exact_spelling, floats)):
        return None
    out = io.StringIO()
    for field, value in fields:
        for item in _items(field, value):
            if schema.is_real(field) and (spelling := _exact_spelling(item)):
                out.write(f"{' ' * indent}{field.name}: {spelling}\n")
            else:
                text_format.PrintField(
                    field, item, out, indent, as_utf8=False, message_formatter=_with_exact_floats
                )
    return out.getvalue().strip()


def _exact_spelling(number: float) -> str | None:
    if math.isnan(number) and math.copysign(1, number) < 0:
        return "-nan"
    # Its short form lies above it, and some parsers read that as infinity.
    return repr(number) if abs(number) == _FLOAT32_MAX else None


def _items(field: Any, value: Any) -> Any:
    return value if schema.is_repeated(field) else (value,)
