from itertools import pairwise
from random import Random

import pytest

from refengine.drawing.spelling import readable, visible

FAMILY = "👨\u200d👩\u200d👧"


@pytest.mark.parametrize(
    ("pieces", "names"),
    [
        ([b"a b", b""], ["a␣b", ""]),
        ([b" \xe7", b"\x8c", b"\xab!"], ["␣猫[1/3]", "猫[2/3]", "猫[3/3]!"]),
        ([b"\xe7\x8c", b"\xab\xe7", b"\x8a\xac"], ["猫[1/2]", "猫[2/2]犬[1/2]", "犬[2/2]"]),
        ([FAMILY[:2].encode(), FAMILY[2:].encode()], [f"{FAMILY}[1/2]", f"{FAMILY}[2/2]"]),
        ([b"a", b"\xe7", b"b"], ["a", "\ufffd", "b"]),
        (["\u3000".encode(), b"x" * 30], ["␣", "x" * 24 + "..."]),
    ],
)
def test_a_token_is_named_after_the_characters_that_it_is_part_of(pieces, names):
    assert readable(pieces) == names


def test_a_text_is_legible_however_it_is_cut():
    data, random = f"é猫が{FAMILY}🇯🇵नमस्ते".encode(), Random(0)
    for _ in range(200):
        cuts = [0, *sorted(random.sample(range(1, len(data)), 20)), len(data)]
        names = readable([data[a:b] for a, b in pairwise(cuts)])
        assert all(name and "\ufffd" not in name and "\\" not in visible(name) for name in names)


def test_only_what_would_act_or_hide_is_spelt_out():
    for text in FAMILY, "猫\u3000犬", "می\u200cشود", "\U0001fa77", "❤\ufe0f":
        assert visible(text) == text
    assert visible("a\x1b\n\u202e\u200b b\u200d\udc80") == r"a\x1b\n\u202e\u200b b\u200d\udc80"
