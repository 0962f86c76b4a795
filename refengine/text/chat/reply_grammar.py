"""Grammars for a reply, in llguidance's Lark.

Reasoning and content are free. A rule marked [lazy] ends at its first match, and wins over any
text that could go on. So as soon as the model has written the opening of a call, it is held to a
function that exists and to its schema. The parser takes the same turns at the same places.
"""

from refengine.text.constraints.part import Part, blaming

from .argument_grammar import ArgumentGrammar
from .parameters import Parameters
from .patterns import ANY_SPACE, MAX_SPACE, SPACE, either, in_lark, literal, without
from .reply_format import ReplyFormat
from .reply_parser import call_start


def reply_grammar(format: ReplyFormat) -> list[Part]:
    """A reply that may call functions. Its content, if it may have any, is free."""
    tags, calls = format.tags, format.calls
    assert calls  # or there would be nothing to hold the reply to
    arguments, choices = ArgumentGrammar(calls.notation), []
    with blaming("tools"):
        for name, schema in format.functions.items():
            parameters = Parameters(schema, calls.notation, name in format.strict)
            start = in_lark(literal(name) + calls.after_name)
            choices.append(f"{start} {arguments.arguments(name, parameters)}")
    # White space may end the reply, or a model that wrote some would have to call again.
    more = f"({in_lark(calls.between)} call)*" if calls.between else ""
    end = in_lark(calls.end + SPACE * bool(more))
    rules = {
        "calls": f"{in_lark(calls.before_name)} call {more} {end}",
        "call": " | ".join(choices),
    }

    space = SPACE if format.must_call else ANY_SPACE
    rules["opening[lazy]"] = in_lark(space + calls.opening)
    answers, thoughts = ["opening calls"], []
    if calls.ends_reasoning:
        rules["thought_and_opening[lazy]"] = f"{without('')} {in_lark(calls.opening)}"
        thoughts.append("thought_and_opening calls")
    if not format.must_call:
        rules["CONTENT"] = without(calls.trigger if calls.follows_content else "")
        rules["THOUGHT"] = without("")
        answers.append("CONTENT")
        thoughts.append("THOUGHT")
        for name, ending, rest in (
            ("call", calls.opening * calls.follows_content, "calls"),
            ("markup", tags.after_content, "section"),
            ("thought", tags.any_start if tags.after_content and tags.start else "", "reasoning"),
        ):
            if ending:
                rules[f"content_before_{name}[lazy]"] = f"CONTENT {in_lark(either(ending))}"
                answers.append(f"content_before_{name} {rest}")
    first = _sections(format, space, "", answers, thoughts) | rules
    return [_part(first, arguments.rules), *arguments.parts]


def opening_grammar(format: ReplyFormat) -> list[Part]:
    """All that comes before the content."""
    gap = in_lark(f"[{literal(format.gap)}]{{1,{MAX_SPACE}}}") + "?" if format.gap else ""
    return [_part(_sections(format, SPACE, gap, ['""'], []), [])]


def not_content(format: ReplyFormat, is_first: bool) -> str:
    """A pattern for the starts that make a text markup or a call, or "" if there are none.

    is_first: whether nothing comes before the text.
    """
    tags = format.tags
    may_reason = tags.start and (is_first or tags.markup)
    starts = [tags.any_start if may_reason else "", tags.markup, call_start(format)]
    return ANY_SPACE + either(*starts) if any(starts) else ""


def _sections(
    format: ReplyFormat, space: str, gap: str, answers: list[str], thoughts: list[str]
) -> dict[str, str]:
    """The rules for reasoning and markup.

    answers: what may follow those. thoughts: what may stand in place of reasoning and its end.
    """
    tags, calls = format.tags, format.calls
    rules = {"start": "reasoning" if format.is_reasoning else "section", "section": "answer"}
    if tags.markup:
        rules["markup[lazy]"] = in_lark(space + tags.markup)
        answers = [*answers, f"markup {gap} section"]
    if tags.start:
        thought = without(calls.opening if calls and calls.ends_reasoning else "")
        following = "section" if tags.markup else "answer"
        rules["section"] = "reasoning_start reasoning | answer"
        rules["reasoning_start[lazy]"] = in_lark(space + tags.any_start)
        rules["reasoning"] = " | ".join([f"thought_and_end {gap} {following}", *thoughts])
        rules["thought_and_end[lazy]"] = f"{thought} {in_lark(tags.any_end)}"
    return rules | {"answer": " | ".join(answers)}


def _part(rules: dict[str, str], further: list[str]) -> Part:
    lines = [f"{name}: {definition}" for name, definition in rules.items()]
    return {"lark_grammar": "\n".join(lines + further)}
