"""Finding what a `$ref` in a JSON Schema points to. Only the schema itself is looked in."""

from typing import Any
from urllib.parse import unquote, urljoin

from refengine.system.cancellation import check_cancelled

_MAX_ADDRESS = 2048  # characters
_ROOT = "file:///"  # the address of a schema that gives none. Any would do that urljoin knows.
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_DATA = "const", "enum", "default", "examples"


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self._named: dict[tuple[str, str], Any] = {(_ROOT, ""): root}  # by address and anchor
        self._addresses: dict[int, str] = {}  # by each schema's id(): what its $ref is relative to
        id_key = "id" if "draft-04" in str(root.get("$schema")) else "$id"
        waiting: list[tuple[Any, str]] = [(root, _ROOT)]
        while waiting:
            check_cancelled()
            schema, address = waiting.pop()
            if isinstance(schema, list):
                waiting += [(each, address) for each in schema]
            if not isinstance(schema, dict):
                continue
            if isinstance(name := schema.get(id_key), str):
                address, anchor = _located(name, address)
                self._named.setdefault((address, anchor), schema)
            for key in "$anchor", "$dynamicAnchor":
                if isinstance(schema.get(key), str):
                    self._named.setdefault((address, schema[key]), schema)
            self._addresses[id(schema)] = address
            for key, value in schema.items():
                if key in _BY_NAME and isinstance(value, dict):
                    waiting.append((list(value.values()), address))
                elif key not in _DATA:
                    waiting.append((value, address))

    def target(self, schema: dict[str, Any]) -> Any:
        if not isinstance(reference := schema["$ref"], str):
            raise ValueError(f"$ref must be text, not {reference!r:.60}")
        address, fragment = _located(reference, self._addresses.get(id(schema), _ROOT))
        anchor, *steps = fragment.split("/")  # as in #name, or in #/$defs/name
        try:
            found = self._named[address, anchor]
            for step in steps:
                is_index = isinstance(found, list) and step.isdecimal()
                found = found[int(step) if is_index else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError):
            raise ValueError(f"$ref {reference!r:.100} points to nothing in this schema") from None
        return found


def _located(reference: str, base: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    if len(address := urljoin(base, address)) > _MAX_ADDRESS:
        raise ValueError(f"an $id or $ref is over the limit of {_MAX_ADDRESS} characters")
    return address, unquote(fragment)
