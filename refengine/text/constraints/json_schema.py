"""A JSON Schema, as one of llguidance's grammars."""

import json
from collections.abc import Mapping
from typing import Any

from .part import Part, blaming, checked_text, only_part

# A small model that may write any amount of white space often never stops.
_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_part(kind: str, schema: Any, is_lenient: bool = False) -> Part:
    """is_lenient: ignore the keywords that cannot be enforced, and do not refuse them."""
    import llguidance

    with blaming(kind):
        if isinstance(schema, Mapping):
            schema = json.dumps(dict(schema), allow_nan=False)
        options = _ONE_LINE | {"lenient": is_lenient}
        text = checked_text(schema, "text or a dict")
        return only_part(llguidance.LLMatcher.grammar_from_json_schema(text, defaults=options))
