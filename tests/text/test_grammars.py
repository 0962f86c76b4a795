"""GBNF: what a grammar means, how mistakes are named, and its limits."""

import json
import os
import random
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support.grammar_fuzz import chain
from support.grammars import LETTERS, language_of, random_grammar, source_of, write_small_vocabulary

from refengine import InvalidArgument, Tokenizer
from refengine.system.cancellation import Cancelled, cancellable
from refengine.text.constraints import earley, grammar_constraint
from refengine.text.constraints.constraint import constraint_from

END, THINK, UNTHINK = 0, 1, 2


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return write_small_vocabulary(tmp_path_factory.mktemp("grammars") / "vocabulary.gguf")


@pytest.fixture(scope="module")
def tokenizer(vocabulary):
    return Tokenizer.load(vocabulary)


@pytest.fixture(scope="module")
def ids(tokenizer):
    return {tokenizer.piece(id): id for id in range(tokenizer.n_vocab) if tokenizer.piece(id)}


@pytest.fixture(scope="module")
def after(tokenizer, ids):
    def after(source, *parts):
        """A part is an id, a token's bytes, or a text to give by bytes. None if one is barred."""
        constraint = constraint_from(tokenizer, None, None, source)
        for part in parts:
            for each in [bytes([b]) for b in part.encode()] if isinstance(part, str) else [part]:
                if not constraint.allowed()[token := ids.get(each, each)]:
                    return None
                constraint.accept(token)
        return constraint

    return after


def can_end(constraint):
    return bool(constraint and constraint.allowed()[END])


LINES = 'root ::= (sum "=" gap sum "\\n")+\nsum ::= [0-9]+ gap ("+" sum)?\ngap ::= [ \\n]*'


@pytest.mark.parametrize(
    ("source", "whole", "others"),
    [
        ('root ::= word "ing"\nword ::= [a-z]+', ["sing", "singing"], ["ing", "sings"]),
        (LINES, ["1+2=3\n", "1=1\n\n2=2\n"], ["1+2=3"]),
        ('root ::= [0-9]+ [0-9] | "a"* "ab"', ["12", "aab"], ["1", "b"]),
        ("root ::=", [""], ["a"]),
        ('root ::= | "a" empty\nempty ::= ""* ( | )', ["", "a"], ["aa"]),
        ('root ::= "ab"{2} "c"{0} "d"{2}{1,2}', ["ababdd", "ababdddd"], ["abbdd", "ababddd"]),
        (r'root ::= "\x41\u00e9\U0001F600\t\"\\\[\]\-#" # "', ['Aé😀\t"\\[]-#'], []),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        ('\ufeffroot ::=\r\n  a_b |\r\n  "b"\ra_b ::= "a"\r\n', ["a", "b"], [""]),
        ('root ::= root "+" root | "1"', ["1", "1+1+1"], ["1+"]),
        ('root ::= "a" root', [], ["", "aaa"]),
        ("root ::= .", ["\n", "😀"], ["", "\0", "ab"]),
    ],
)
def test_what_a_grammar_means(after, source, whole, others):
    assert [text for text in whole + others if can_end(after(source, text))] == whole


def test_a_large_count_is_exact(after, ids):
    constraint = after('root ::= "a"{0,2001}')
    for _ in range(667):
        assert constraint.is_whole and not constraint.is_finished
        constraint.accept(ids[b"aaa"])
    assert constraint.is_finished


def test_random_grammars_mean_what_the_definition_says(tokenizer, ids):
    """After each start of up to two letters, for each token that is made of the letters."""
    spellings = {(a + b).encode()[:n] for a in LETTERS for b in LETTERS for n in range(1, 7)}
    pieces, n_compared = sorted(spellings & ids.keys()), 0
    for rng in map(random.Random, range(120)):
        grammar = random_grammar(rng)
        source, (whole, starts) = source_of(grammar, rng), language_of(grammar, 4)
        try:
            todo = [(constraint_from(tokenizer, None, None, source), "")]
        except InvalidArgument as error:
            assert "recurses for ever" in str(error)
            continue
        n_compared += 1
        begun = {text.encode()[:n] for text in starts for n in range(13)}
        for constraint, text in todo:
            allowed = constraint.allowed()
            assert allowed[END] == constraint.is_whole == (text in whole), (source, text)
            for piece in pieces:
                # A class such as [^é] has other characters that begin as é does.
                if not (piece.endswith(b"\xc3") and "[^é]" in source):
                    expected = text.encode() + piece in begun
                    assert allowed[ids[piece]] == expected, (source, text, piece)
            for letter in LETTERS * (len(text) < 2):
                if text + letter in starts:
                    following, data = constraint.fork(), letter.encode()
                    for piece in rng.choice([[data], [bytes([byte]) for byte in data]]):
                        assert following.takes(ids[piece])
                        following.accept(ids[piece])
                    todo.append((following, text + letter))
    assert n_compared > 110


def test_a_token_may_hold_part_of_a_character(after, tokenizer):
    def allowed(source, *parts):
        return {tokenizer.piece(id) for id in np.flatnonzero(after(source, *parts).allowed())}

    assert allowed('root ::= "東é"') == {b"\xe6", b"\xe6\x9d", "東".encode(), "東é".encode()}
    assert allowed('root ::= "東é"', b"\xe6\x9d") == {b"\xb1", b"\xb1\xc3"}
    assert allowed('root ::= "a" "é"?', b"a\xc3") == {b"\xa9"}  # and not the end
    assert can_end(after("root ::= [^é]", "ü")) and not after("root ::= [^é]", "é")
    for data in b"\x80", b"\xc0", b"\xe0\x80", b"\xed\xa0", b"\xf4\x90", b"\xf5", b"\xc3a":
        assert not after("root ::= .*", *(bytes([byte]) for byte in data))


def test_token_rules(after, ids):
    thinking = "root ::= <think> !</think>* </think> .*"
    assert can_end(after(thinking, THINK, "é</think>", THINK, UNTHINK, "a"))
    assert not can_end(after(thinking, THINK, "</think>")) and not after(thinking, "<")
    assert not after(thinking, THINK, UNTHINK, THINK)  # it is named, so it is not characters
    assert can_end(after('root ::= "<think>"', THINK))
    assert not after("root ::= .*", UNTHINK)  # a control token has no text
    for source, expected in ("<[10]>", [10]), ("<[3,7-9,8,999]>", [3, 7, 8, 9]):
        assert np.flatnonzero(after(f"root ::= {source}").allowed()).tolist() == expected
    assert not after("root ::= !<think>", END)
    assert not after('root ::= "a" !<think>', b"ab")  # only whole tokens
    both = 'root ::= !<think> "a" | "ab" "b"'
    assert can_end(after(both, b"ab", "a")) and can_end(after(both, b"ab", "b"))
    assert can_end(after("root ::= !</think>{2} </think>", "a", b"\xc3", UNTHINK))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("# nothing", "no rule named 'root'"),
        ('root ::= a\r\n\r\na ::= "a" b', "line 3: the rule 'b' is not defined"),
        ('root := "a"', 'line 1: expected "::="'),
        ('root ::= "a"\n  | "b"', "line 2: expected a rule's name, but found '|"),
        ('root ::= "a" |\nb ::= "b"', "line 2: a rule starts within another"),
        ('root ::= ("a"\n\n', r'line 1: this "\(" is never closed'),
        ('root ::= "a")', "line 1: expected a symbol"),
        ('\nroot ::= "a\n', 'line 2: this " is never closed'),
        ("root ::= [a-", r"this \[ is never closed"),
        (r"root ::= [\d]", "after a backslash, but found 'd]'"),
        (r'root ::= "\x00"', r"U\+0000 cannot be generated"),
        (r'root ::= "\UFFFFFFFF"', "cannot be generated"),
        ("root ::= [z-a]", "has no character"),
        ("root ::= [^]", "has no character"),
        ("root ::= *", "nothing before this"),
        ('root ::= "a"{3,2}', "wrong way round"),
        ('root ::= "a"{,2}', "expected a number"),
        ('root ::= !"a"', "expected a token"),
        ("root ::= <[9-3]>", "wrong way round"),
        ("root ::=\n<nothing>", "line 2: <nothing> is not one token"),
        ("root ::= <[0]>", "only those that end generation"),
        ("root ::= <[999]>", "matches no token"),
        ('root ::= "a" b\nb ::= c b "b"\nc ::= ""', "line 2: the rule 'b' recurses for ever"),
        ("root ::= " + "(" * 257 + ")" * 257, "limit of 256 deep"),
        ('root ::= "a"{200000} "b"{200000}', "limit of 300000 symbols"),
        ("#" * (2**18 + 1), "limit of 262144 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_line(after, source, message):
    with pytest.raises(InvalidArgument, match=f"^grammar: .*{message}"):
        after(source)


@pytest.mark.parametrize(
    "source",
    [
        'root ::= (word " "?)+\nword ::= letter+\nletter ::= [a-z]',
        'root ::= word+\nword ::= word [a-z] | [a-z] | " "',
        'root ::= | (a | b) root\na ::= c "!"?\nb ::= c " "?\nc ::= d+\nd ::= [a-z]',
    ],
)
def test_a_loop_costs_nothing_more_however_long_the_text(after, source):
    short, long = (after(source, "ab a" * n)._recognizer.n_steps for n in (5, 100))
    assert short == long


def test_the_work_of_a_chain_of_rules_is_linear(after):
    short, long = (after(chain('@ "a"', n), "aaa")._recognizer.n_steps for n in (1000, 2000))
    assert long < 2.1 * short


@pytest.mark.parametrize(
    "sources", [({"items": {}}, None, None), (None, "a", None), (None, None, 'root ::= "gone"')]
)
def test_preparing_stops_once_it_is_unwanted(tokenizer, sources):
    (unwanted := threading.Event()).set()
    with pytest.raises(Cancelled):
        cancellable(lambda: constraint_from(tokenizer, *sources), unwanted)


def test_forgetting_changes_nothing(after, monkeypatch):
    source, text = 'root ::= ("(" root ")" | [a-z]+)*', "(a(b)(("
    expected = after(source, text).allowed()
    monkeypatch.setattr(grammar_constraint, "_MAX_REMEMBERED", 0)
    assert (after(source, text).allowed() == expected).all()
    assert can_end(after(source, text, ")))")) and not can_end(after(source, text, "))"))


def test_the_work_for_one_token_has_a_limit(after, monkeypatch):
    monkeypatch.setattr(earley, "MAX_STEPS", 1000)
    assert can_end(after('root ::= "a"{300}', "a" * 300))
    with pytest.raises(InvalidArgument, match="too ambiguous"):
        after('root ::= root root | "a"', "a" * 100)


@pytest.mark.parametrize(
    ("n_seeds", "size", "seconds"),
    [(400, 400, 60), pytest.param(10_000, 10_000, 600, marks=pytest.mark.witness)],
)
def test_no_grammar_ends_or_hangs_the_process(vocabulary, n_seeds, size, seconds):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    arguments = map(str, (vocabulary, n_seeds, size, seconds))
    child = subprocess.run(
        [sys.executable, "-P", "-m", "support.grammar_fuzz", *arguments],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    counts, huge = json.loads(child.stdout)
    print(counts, huge)
    assert min(counts["followed"], counts["refused"]) > n_seeds / 5
    refused = {name for name, outcome in huge.items() if outcome == "refused"}
    assert refused == {"a circle", "nested too deep", "a large count"}
    assert huge["a chain"] == huge["many words"] == huge["nested"] == "followed"
