"""JSON Schemas of the kinds that people ask for. Each bounds its answer's length."""

WORD = {"type": "string", "maxLength": 12}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "überrascht", "🙂"]}, sure={"type": "boolean"}),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    record(
        day={"type": "string", "format": "date"}, code={"pattern": "^[A-Z]{3}-[0-9]{2}$", **WORD}
    ),
    record(where=record(city=WORD, zip={"type": "integer", "minimum": 1000, "maximum": 9999})),
    {"anyOf": [{"type": "null"}, record(error=WORD), {"const": [1, "two"]}]},
    record(a={"$ref": "#/$defs/pair"}, b={"$ref": "#/$defs/pair"})
    | {"$defs": {"pair": record(x={"enum": [0, 1.5]}, y={"type": ["boolean", "null"]})}},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    record(tags={"type": "array", "items": {"enum": ['a"b', "c\\d", "e\nf"]}, "maxItems": 3}),
    record(n={"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 50}, note=WORD)
    | {"required": ["n"]},
]
