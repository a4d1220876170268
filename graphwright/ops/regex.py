"""RE2's regular expressions, rewritten for Python's `re`, which reads much of them differently.

Text is decoded from UTF-8. A byte that is invalid there becomes a surrogate, which nothing matches.
"""

from __future__ import annotations

import collections
import functools
import re
import sys
import unicodedata

import numpy as np

from graphwright.ir import Array, Unsupported

_MAX_REPEATS = 1000
_CODES = sys.maxunicode + 1
_SURROGATES = slice(0xD800, 0xE000)

_CHARACTER = r"""
    \\x\{[0-9A-Fa-f]+\} | \\x[0-9A-Fa-f]{2} | \\0[0-7]{0,2} | \\[1-7][0-7]{1,2}
    | \\[afnrtv] | \\(?![0-9A-Za-z])[\0-\x7f] | [^\\]"""
_NAMED_CLASS = r"\\[dDsSwW] | \\[pP](?:\{[^}]*\}|.)"
_MEMBER = re.compile(
    rf"""(?P<named> \[:\^?[a-z]+:\] | {_NAMED_CLASS})
    | (?P<low> {_CHARACTER}) (?: -(?!\]) (?P<high> {_CHARACTER}) | (?!-[^\]]))""",
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(
    rf"""\\Q (?P<quoted> .*?) (?:\\E|\Z)
    | (?P<repeat> (?: [*+?] | \{{ (?:0|[1-9]\d*) (?:,(?:0|[1-9]\d*)?)? \}} ) \??)
    | \(\? (?P<flags> [imsU]* (?:-[imsU]+)? [:)])
    | (?P<group> \( (?:\?P?<\w+> | (?!\?)))
    | (?P<anchor> [$^] | \\[AzbB])
    | (?P<named> {_NAMED_CLASS})
    | (?P<special> [.|)] | \[\^?)
    | (?!\() (?P<character> {_CHARACTER})""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ANCHORS = {"^": r"\A", "$": r"\Z", r"\A": r"\A", r"\z": r"\Z", r"\b": r"\b", r"\B": r"(?!\b)"}
_LINE_ANCHORS = _ANCHORS | {"^": r"(?<![^\n])", "$": r"(?![^\n])"}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
# fmt: off
_ASCII_CLASSES = {
    "d": "09", "s": "\t\n\f\r  ", "w": "09AZaz__", "alnum": "09AZaz", "alpha": "AZaz",
    "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09", "graph": "!~",
    "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ",
    "word": "09AZaz__", "xdigit": "09AFaf",
}
"""Each two characters are the ends of a range."""
# fmt: on


def _code(written: str) -> int:
    if len(written) == 1:
        return ord(written)
    if written[1] == "x":
        return int(written[2:].strip("{}"), 16)
    return int(written[1:], 8) if written[1].isdigit() else ord(_CONTROLS.get(c := written[1], c))


def _between(*ends: int) -> Array:
    """Make a set of characters, which is a flag for each code."""
    members = np.zeros(_CODES, bool)
    for low, high in zip(ends[::2], ends[1::2], strict=True):
        if not low <= high < _CODES:
            raise ValueError("a range of characters is not valid")
        members[low : high + 1] = True
    return members


@functools.cache
def _categories() -> Array:
    return np.array([unicodedata.category(chr(code)) for code in range(_CODES)], "S2")


def _category(name: str) -> Array:
    if name == "Any":
        return _between(0, sys.maxunicode)
    members: Array = (_categories().astype(f"S{len(name)}") == name.encode()) & (
        _categories() != b"Cn"
    )
    if not members.any():
        raise Unsupported(
            f"{name!r} is none of Unicode's general categories, and scripts are not known"
        )
    return members


@functools.cache
def _orbits() -> list[list[int]]:
    """List the groups of characters that differ in case only."""
    groups = collections.defaultdict(list)
    for code in range(0x20000):
        forms = (c := chr(code)).casefold(), c.lower(), c
        groups[next(form for form in forms if len(form) == 1)].append(code)
    return [group for group in groups.values() if len(group) > 1]


def _folded(members: Array, flags: set[str]) -> Array:
    for orbit in _orbits() if "i" in flags else ():
        members[orbit] = any(members[code] for code in orbit)
    return members


def _named(written: str, flags: set[str]) -> Array:
    is_negated = ("^" in written) != written[1].isupper()
    if written[1] in "pP":
        members = _category(written[2:].strip("{^}"))
    elif (ends := _ASCII_CLASSES.get(written.strip("[:^]\\").lower())) is not None:
        members = _between(*map(ord, ends))
    else:
        raise ValueError(f"there is no class {written}")
    return _folded(members, flags) ^ is_negated


def _bracketed(pattern: str, start: int, flags: set[str]) -> tuple[Array, int]:
    """Read the members of a class, and find its end. The first may be a bracket."""
    members, at = _between(), start
    while at == start or not pattern.startswith("]", at):
        if (found := _MEMBER.match(pattern, at)) is None:
            raise ValueError("a class does not end, or has a bad escape")
        if found["named"]:
            members |= _named(found["named"], flags)
        else:
            members |= _between(_code(found["low"]), _code(found["high"] or found["low"]))
        at = found.end()
    return _folded(members, flags), at + 1


def _spelled(members: Array) -> str:
    members[_SURROGATES] = False
    edges = np.flatnonzero(np.diff(members, prepend=False, append=False)).reshape(-1, 2)
    ranges = "".join(f"\\U{low:08x}-\\U{stop - 1:08x}" for low, stop in edges.tolist())
    return f"[{ranges}]" if ranges else "(?!)"


def _literal(code: int, flags: set[str]) -> str:
    orbits = (orbit for orbit in _orbits() if code in orbit) if "i" in flags else iter(())
    return f"[{''.join(map(re.escape, map(chr, next(orbits, [code]))))}]"


def _translated(pattern: str) -> str:
    parts, scopes, at, previous = list[str](), [set[str]()], 0, None
    while at < len(pattern):
        if (token := _TOKEN.match(pattern, at)) is None:
            raise ValueError(f"RE2 has no {pattern[at : at + 3]!r}")
        text, at, flags = token[token.lastgroup or 0], token.end(), scopes[-1]
        match token.lastgroup, text:
            case "quoted", _:
                parts += (_literal(ord(c), flags) for c in text)
            case "repeat", _:
                if (
                    previous == "repeat"
                    or max(map(int, re.findall(r"\d+", text + "0"))) > _MAX_REPEATS
                ):
                    raise ValueError(f"cannot repeat by {text}")
                is_lazy = text[1:].endswith("?")
                parts.append(text[: -is_lazy or None] + "?" * (is_lazy != ("U" in flags)))
            case "flags", _:
                added, _, removed = text[:-1].partition("-")
                changed = (flags | set(added)) - set(removed)
                scopes[-1:] = [flags, changed] if text[-1] == ":" else [changed]
                parts += ["(?:"] if text[-1] == ":" else []
            case "group", _:
                scopes.append(flags)
                parts.append("(")
            case "anchor", _:
                parts.append(f"(?:{(_LINE_ANCHORS if 'm' in flags else _ANCHORS)[text]})")
            case "named", _:
                parts.append(_spelled(_named(text, flags)))
            case "special", ".":
                parts.append(_spelled(~(_between() if "s" in flags else _between(*b"\n\n"))))
            case "special", "|" | ")":
                scopes = (scopes[:-1] or scopes) if text == ")" else scopes
                parts.append(text)
            case "special", _:
                members, at = _bracketed(pattern, at, flags)
                parts.append(_spelled(members ^ (text == "[^")))
            case _:
                parts.append(_literal(_code(text), flags))
        previous = token.lastgroup
    return "".join(parts)


@functools.lru_cache(maxsize=256)
def compiled(pattern: bytes) -> re.Pattern[str]:
    """Compile a pattern, or raise ValueError if RE2 would refuse it."""
    try:
        return re.compile(_translated(pattern.decode()), re.ASCII)
    except (re.error, ValueError) as error:
        raise ValueError(
            f"the pattern {pattern!r} is not valid: {getattr(error, 'msg', error)}"
        ) from None


def matches(pattern: re.Pattern[str], text: bytes) -> bool:
    """Whether the whole text matches."""
    return pattern.fullmatch(text.decode(errors="surrogateescape")) is not None


def replaced(pattern: re.Pattern[str], rewrite: bytes, is_global: bool, encoded: bytes) -> bytes:
    r"""Replace the first match, or each, by `rewrite`, in which \0 to \9 stand for groups."""
    text, template = (x.decode(errors="surrogateescape") for x in (encoded, rewrite))
    # At a bad escape, RE2 silently drops the rest of the rewrite, or the one replacement.
    valid = re.sub(r"(\\[\\0-9])|\\.*", r"\1", template, flags=re.DOTALL)
    groups = [int(x) for x in re.findall(r"\\(.)", template) if "0" <= x <= "9"]
    if max(groups, default=0) > pattern.groups or not (is_global or valid == template):
        return encoded
    pieces = re.split(r"\\(.)", valid)
    parts, done, at, last = [], 0, 0, None
    while at <= len(text) and (found := pattern.search(text, at)):
        if found.end() == last:  # An empty match does not count right after another.
            at += 1
            continue
        parts.append(text[done : found.start()])
        parts += (found[int(x)] or "" if k % 2 and x != "\\" else x for k, x in enumerate(pieces))
        done = at = last = found.end()
        if not is_global:
            break
    return "".join([*parts, text[done:]]).encode(errors="surrogateescape")
