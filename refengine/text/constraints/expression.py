"""A regular expression, as one of llguidance's grammars."""

from .part import Part, blaming, checked_text, only_part


def regex_part(source: str) -> Part:
    import llguidance

    with blaming("regex"):
        return only_part(llguidance.grammar_from("regex", checked_text(source)))
