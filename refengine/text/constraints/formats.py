"""The `format` of a string in a JSON Schema, as a pattern.

Validators differ on the rarer texts of a format. These patterns keep to what all of them take.
"""

from typing import Any

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME, _ZONE = rf"{_MINUTE}:[0-5][0-9](\.[0-9]+)?", f"(Z|[+-]{_MINUTE})"
_DURATION = "P(#W|(#Y(#M(#D)?)?|#M(#D)?|#D)(@)?|@)".replace("@", "T(#H(#M(#S)?)?|#M(#S)?|#S)")

_HEX = "[0-9a-fA-F]"
_UUID = f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"


def _groups(most: int) -> str:
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


# Eight groups, or up to seven around a "::".
_SHORTENED = "|".join(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))
_IPV6 = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_SHORTENED})"
_END_OF_LABEL = "([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_LABEL = f"[a-zA-Z0-9]{_END_OF_LABEL}"
_HOST = rf"({_LABEL}\.)*[a-zA-Z]{_END_OF_LABEL}"  # or it would be read as an address

_IN_MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_IN_MAILBOX}(\.{_IN_MAILBOX})*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"

_IN_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})"
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_PATH = f"(/({_IN_URI}|[@/])*)?"
_AFTER_PATH = rf"(\?({_IN_URI}|[@/?])*)?(#({_IN_URI}|[@/?])*)?"
_LOCATED = rf"://({_IN_URI}+@)?({_HOST}|{_IPV4}|\[{_IPV6}\])(:{_PORT})?{_PATH}"
_SCHEME = "[a-z][a-z0-9+.-]*"
_URI = f"({_SCHEME}({_LOCATED}|:({_IN_URI}|@)+{_PATH})|file://{_PATH}){_AFTER_PATH}"

_STANDARD = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "duration": _DURATION.replace("#", "[0-9]{1,6}"),
    "uuid": _UUID,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "hostname": _HOST,
    "email": _EMAIL,
    "uri": _URI,
}
# Those that bar no value which a validator takes, though they bar some of its spellings.
_WIDE = {name: _STANDARD[name] for name in ("date", "uuid", "ipv4")}
_WIDE |= {"time": f"{_TIME}{_ZONE}?", "date-time": f"{_DATE}T{_TIME}{_ZONE}?"}


def format_patterns(schemas: list[dict[str, Any]], is_wide: bool) -> list[str]:
    """For a string that must fit all the schemas. is_wide: bar no valid value."""
    patterns = []
    for schema in schemas:
        name = schema.get("format")
        if name is None or (is_wide and name not in _WIDE):
            continue
        if name not in _STANDARD:
            raise ValueError(f"the format {name!r:.60} cannot be enforced")
        patterns.append((_WIDE if is_wide else _STANDARD)[name])
    return [f"^({each})$" for each in patterns]
