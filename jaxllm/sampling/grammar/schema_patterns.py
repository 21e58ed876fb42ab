"""Translates a JSON schema's patterns, which are ECMA-262, into llguidance's regular expressions.

The two read the same text differently in places, such as `.`, `\\s` and `[[]`. What only Python and
Rust have, such as `(?i)` and `\\A`, is kept, since Pydantic passes it on.
"""

import re

_CLASSES = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r \xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}",
}
_CONTROLS = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "b": "\b", "0": "\0"}
_ANCHORS = {r"\A": "^", r"\z": "$", r"\Z": "$"}
_ANY, _NONE = "(?s:.)", r"[^\x00-\x{10ffff}]"
_ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[upPx]\{[^}]{1,99}\}|u[0-9a-fA-F]{4}"
    r"|x[0-9a-fA-F]{2}|[pP][A-Z]|c[A-Za-z]|k<\w+>|[1-9][0-9]*|.)"
)
_MEMBER = re.compile(rf"\[:[a-z]+:\]|{_ESCAPE}|.", re.DOTALL)
# A `]` that begins a set is a member, as in Python and Rust, if another `]` is left to close it.
_FIRST_BRACKET = r"\^?\](?=(?:\\.|[^][\\])*+\])"
_TOKEN = re.compile(
    rf"(?P<set>\[(?:{_FIRST_BRACKET})?(?:\[:[a-z]+:\]|\\.?|[^]\\])*+(?:\]|\Z))"
    rf"|(?P<look>\(\?<?[=!])|(?P<reference>\\[1-9][0-9]*|\\k<\w+>|\(\?P=\w+\))"
    rf"|(?P<named>\(\?P?<\w+>)|(?P<flags>\(\?[a-zA-Z-]*[:)])"
    rf"|(?P<same>\{{[0-9]+,?[0-9]*\}}|[()|*+?^$]|\w+)|{_ESCAPE}|.",
    re.DOTALL,
)


def translate(pattern: str, is_lenient: bool) -> str:
    """Look-around, word boundaries and back-references cannot be enforced. They raise a
    `ValueError`, or if `is_lenient`, give way to something that matches at least as much."""
    parts: list[str] = []
    groups: list[int] = []  # where in `parts` each open one starts
    dot = r"[^\n\r\x{2028}\x{2029}]"
    for match in _TOKEN.finditer(pattern):
        token, kind = match[0], match.lastgroup
        if kind in ("look", "reference") or token in (r"\b", r"\B"):
            if not is_lenient:
                raise ValueError(f"{token} in the pattern {pattern!r:.200} cannot be enforced")
            token = {"look": "(?=", "reference": f"(?:{_ANY}*)"}.get(kind or "", "")
        elif kind == "flags":
            if "x" in token:  # spaces and comments mean something else from here on
                return pattern
            dot = "." if "s" in token else dot
        elif kind == "named":
            token = "(?:"
        elif kind == "set":
            token = _set(token)
        elif kind != "same":
            token = dot if token == "." else _ANCHORS.get(token) or _member(token)[0]
        if match[0].startswith("(") and not match[0].endswith(")"):
            groups.append(len(parts))
        parts.append(token)
        if token == ")" and groups and parts[start := groups.pop()] == "(?=":
            del parts[start:]
    return "".join(parts)


def _set(text: str) -> str:
    if not text.endswith("]"):
        return text  # llguidance will say what is wrong
    is_negated = text.startswith("[^")
    tokens, parts, at = _MEMBER.findall(text[1 + is_negated : -1]), [], 0
    if not tokens:
        return _ANY if is_negated else _NONE
    members = [_member(token) for token in tokens]
    while at < len(tokens):
        ends = members[at : at + 3 : 2]
        is_range = len(ends) == 2 and tokens[at + 1] == "-" and ends[0][1] and ends[1][1]
        parts.append(f"{ends[0][0]}-{ends[1][0]}" if is_range else ends[0][0])
        at += 3 if is_range else 1
    return f"[{'^' * is_negated}{''.join(parts)}]"


def _member(token: str) -> tuple[str, bool]:
    """A character or a class of them, spelled so that it is valid within a set and outside, and
    whether it is one character."""
    code = token[1:]
    if not code:
        character = token
    elif code.lower() in _CLASSES:
        return f"[{'^' * code.isupper()}{_CLASSES[code.lower()]}]", False
    elif token[0] == "[" or (code[0] in "pP" and len(code) > 1):
        return token, False
    elif code[0] == "c" and len(code) == 2:
        character = chr(ord(code[1]) % 32)
    elif len(halves := re.findall("u([0-9a-fA-F]{4})", code)) == 2:
        character = bytes.fromhex("".join(halves)).decode("utf-16-be")
    elif len(code) > 1 or (code.isalnum() and code.isascii() and code not in _CONTROLS):
        return token, True
    else:
        character = _CONTROLS.get(code, code)
    is_plain = character.isalnum() or character in "_ @"
    return character if is_plain else f"\\x{{{ord(character):x}}}", True
