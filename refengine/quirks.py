"""Upstream's known defects, by name.

By default we do what llama.h and the mathematics say. Naming a quirk reproduces the defect
instead, and agreeing with upstream then is what proves the diagnosis.
"""

from collections.abc import Iterable

from .errors import InvalidArgument

SEQ_DIV_REVERSED = "seq-div-reversed"
YARN_SHIFT_GAIN = "yarn-shift-gain"
SEQ_KEEP_ONE_STREAM = "seq-keep-one-stream"

QUIRKS = {
    SEQ_DIV_REVERSED: "`seq_div` turns keys the wrong way",
    YARN_SHIFT_GAIN: "every shift multiplies every cached key by YaRN's gain again",
    SEQ_KEEP_ONE_STREAM: "`seq_keep` spares the sequences in other streams",
}


def parse_quirks(names: str | Iterable[str]) -> frozenset[str]:
    if isinstance(names, str):
        names = QUIRKS if names == "upstream" else [names]
    chosen = frozenset(names)
    for name in chosen - QUIRKS.keys():
        raise InvalidArgument(f"unknown quirk {name!r}; the quirks are {', '.join(QUIRKS)}")
    return chosen
