"""A grammar in llama.cpp's GBNF, as one of llguidance's."""

from .part import Part, blaming, checked_text


def gbnf_part(source: str) -> Part:
    import llguidance

    with blaming("grammar"):
        return {"lark_grammar": llguidance.grammar_from("gbnf", checked_text(source))}
