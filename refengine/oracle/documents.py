"""What golden files have in common: strict JSON that is pleasant to read and to diff."""

import base64
import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ValidationError

from refengine.errors import InvalidArgument
from refengine.system.files import atomic_write, first_problem

MAX_BYTES = 64 << 20


class Strict(BaseModel, extra="forbid"):
    """A misspelt field is an error, not an expectation that goes unchecked."""


def _is_base64(text: str) -> str:
    base64.b64decode(text, validate=True)
    return text


Base64 = Annotated[str, AfterValidator(_is_base64)]


class Provenance(Strict):
    """Who gave the answers."""

    library: str
    commit: str
    cpu: str
    options: str


Document = TypeVar("Document", bound=Strict)


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidArgument(f"it is larger than the limit of {MAX_BYTES >> 20} MB")
        return json.loads(data, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{path}: not usable as JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the field {key!r} appears twice")
        fields[key] = value
    return fields


def parse(data: Any, shape: type[Document], path: Path) -> Document:
    try:
        return shape.model_validate(data, context={"folder": path.parent})
    except ValidationError as error:
        raise InvalidArgument(f"{path}: {first_problem(error)}") from None


def save(document: Strict, path: Path) -> None:
    write(laid_out(document.model_dump(mode="json", exclude_unset=True)), path)


def write(text: str, path: Path) -> None:
    try:
        with atomic_write(path) as partial:
            partial.write_text(text + "\n", "utf-8")
    except BrokenPipeError:
        raise  # the reader has gone, and the command ends quietly
    except OSError as error:
        raise InvalidArgument(f"{path}: {error.strerror}") from None


def laid_out(value: Any, indent: str = "") -> str:
    """One line for anything short and for any plain list; otherwise a line for each item."""
    if isinstance(value, dict) and "op" in value and value.get("expect"):
        return _answered_step(value, indent)
    if isinstance(value, dict) and "expect" in value:  # the question first, then the answer
        value = dict(sorted(value.items(), key=lambda item: item[0] == "expect"))
    flat, inner = json.dumps(value, ensure_ascii=False), indent + "  "
    if len(indent) + len(flat) > 90:
        if isinstance(value, dict):
            lines = [f"{inner}{json.dumps(k)}: {laid_out(v, inner)}" for k, v in value.items()]
            return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
        if isinstance(value, list) and isinstance(value[0], dict | list):
            return "[\n" + ",\n".join(inner + laid_out(v, inner) for v in value) + f"\n{indent}]"
    return flat


def _answered_step(step: dict[str, Any], indent: str) -> str:
    """A line for the question, and one for each field of the answer and each row of logits.

    Answers are most of a golden's bytes, so they have no spaces inside.
    """
    inner, lines = indent + "  ", []
    for name, value in step["expect"].items():
        if name == "logits" and value:
            rows = ",\n".join(f"{inner}  {_tight(row)}" for row in value)
            lines.append(f'{inner}"logits": [\n{rows}\n{inner}]')
        else:
            lines.append(f'{inner}"{name}": {_tight(value)}')
    question = json.dumps({k: v for k, v in step.items() if k != "expect"}, ensure_ascii=False)
    return question.removesuffix("}") + ', "expect": {\n' + ",\n".join(lines) + f"\n{indent}}}}}"


def _tight(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
