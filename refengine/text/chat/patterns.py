"""Regular expressions that Python and llguidance read alike."""

import re

MAX_SPACE = 32  # so that a model cannot go on writing it for ever
SPACE = rf"[ \n]{{0,{MAX_SPACE}}}"
ANY_SPACE = r"[ \t\r\n]*"
ANY = "(?s:.*)"


def literal(text: str) -> str:
    text = re.sub(r"[][(){}\\.+*?|^$]", r"\\\g<0>", text)
    return re.sub(r"[\x00-\x1f]", lambda found: rf"\x{ord(found[0]):02x}", text)


def either(*patterns: str) -> str:
    """Empty ones are left out. If none is left, the result matches nothing."""
    return f"(?:{'|'.join(filter(None, patterns))})" if any(patterns) else r"[^\s\S]"


def in_lark(pattern: str) -> str:
    return "/" + pattern.replace("/", r"\/") + "/" if pattern else ""


def without(pattern: str) -> str:
    """Any text in which the pattern does not occur, as a part of a terminal in Lark."""
    others = f" & ~{in_lark(ANY + either(pattern) + ANY)}" if pattern else ""
    return f"({in_lark(ANY)}{others})"
