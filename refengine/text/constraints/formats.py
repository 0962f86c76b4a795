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
_NOT_FOR_MAIL = r"(.*\.)?[^.]{2}--|.*\.(?i:arpa|invalid|local|localhost|onion|test)$"
_DOMAIN = rf"(?!{_NOT_FOR_MAIL})({_LABEL}\.)+[a-zA-Z]{{2,63}}"
_EMAIL = rf"(?=.{{1,254}}$){_IN_MAILBOX}(\.{_IN_MAILBOX})*@{_DOMAIN}"

_IN_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:-]|%{_HEX}{{2}})"
_PORT = "([0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_PATH = f"(/({_IN_URI}|[@/])*)?"
_AFTER_PATH = rf"(\?({_IN_URI}|[@/?])*)?(#({_IN_URI}|[@/?])*)?"
_SERVER = rf"//({_IN_URI}+@)?({_HOST}|{_IPV4}|\[{_IPV6}\])(:{_PORT})?"
_WEB = f"(https?|wss?|ftp):{_SERVER}|file://(?=/)"  # the schemes for which browsers have rules
_OTHER = f"(?!(https?|wss?|ftp|file):)[a-z][a-z0-9+.-]*:({_SERVER}|//(?=/)|({_IN_URI}|@)+)"
_URI = f"({_WEB}|{_OTHER}){_PATH}{_AFTER_PATH}"

_INTERFACE4 = f"{_IPV4}(/([12]?[0-9]|3[0-2]))?"
_INTERFACE6 = f"{_IPV6}(/([1-9]?[0-9]|1[01][0-9]|12[0-8]))?"
_BASE64 = "(#{4})*(#{2}==|#{3}=)?"

_STANDARD = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "duration": _DURATION.replace("#", "[0-9]{1,6}"),
    "uuid": _UUID,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "hostname": f"(?=.{{1,253}}$){_HOST}",
    "email": _EMAIL,
    "uri": _URI,
}
_PYDANTIC = {
    **dict.fromkeys(["binary", "password", "path"], "(?s:.*)"),
    **{f"uuid{n}": f"(?=.{{14}}{n}.{{4}}[89abAB]){_UUID}" for n in range(1, 9)},
    "base64": _BASE64.replace("#", "[a-zA-Z0-9+/]"),
    "base64url": _BASE64.replace("#", "[a-zA-Z0-9_-]"),
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _INTERFACE4,
    "ipv6interface": _INTERFACE6,
    "ipvanyinterface": f"{_INTERFACE4}|{_INTERFACE6}",
    "fraction": r"-?[0-9]+(\.[0-9]+|/[1-9][0-9]*)?",
}
# Together with a schema's own pattern, counted lengths can be too much work for llguidance.
_UNCOUNTED_HOST = r"[a-zA-Z0-9]+((\.|-+)[a-zA-Z0-9]+)*"
_BESIDE_A_PATTERN = _STANDARD | {"hostname": _UNCOUNTED_HOST}
_BESIDE_A_PATTERN["email"] = rf"{_IN_MAILBOX}(\.{_IN_MAILBOX})*@{_UNCOUNTED_HOST}"
# Those that bar no value which a validator takes, though they bar some of its spellings.
_WIDE = {name: _STANDARD[name] for name in ("date", "uuid", "ipv4")}
_WIDE |= {"time": f"{_TIME}{_ZONE}?", "date-time": f"{_DATE}T{_TIME}{_ZONE}?"}


def format_patterns(schemas: list[dict[str, Any]], is_wide: bool) -> list[str]:
    """For a string that must fit all the schemas. is_wide: bar no valid value."""
    has_pattern = any("pattern" in each for each in schemas)
    known = _BESIDE_A_PATTERN if has_pattern else _STANDARD | _PYDANTIC
    patterns = []
    for schema in schemas:
        name = schema.get("format")
        if is_wide or name is None:
            patterns += [_WIDE[name]] if name in _WIDE else []
        elif name == "uri" and schema.get("maxLength") == 2083:  # all that shows pydantic's HttpUrl
            patterns.append(f"https?:{_SERVER}{_PATH}{_AFTER_PATH}")
        elif name == "binary" and "maxLength" in schema:  # where pydantic counts bytes
            patterns.append(r"[\x00-\x7f]*")
        elif name in known:
            patterns.append(known[name])
        elif not has_pattern:  # zod has many formats of its own, and says each as a pattern too
            raise ValueError(f"the format {name!r:.60} cannot be enforced")
    return [f"^({each})$" for each in patterns]
