"""The names of upstream's known defects, and what each means."""

from collections.abc import Collection, Iterable

from refengine.errors import InvalidArgument

SEQ_DIV_REVERSED = "seq-div-reversed"
YARN_SHIFT_GAIN = "yarn-shift-gain"
TRIAL_EVICTS = "trial-placement-evicts"
FAILED_DECODE_HEAD = "failed-decode-head"
MLA_SHIFT_HADAMARD = "mla-shift-hadamard"
SAVE_BEFORE_UPDATE = "save-before-update"
SEQ_KEEP_ONE_STREAM = "seq-keep-one-stream"
RECURRENT_WILDCARD = "recurrent-wildcard"
EMPTY_LOAD_KEEPS = "empty-load-keeps"
FAILED_LOAD_RESIDUE = "failed-load-residue"
LOAD_BEFORE_UPDATE = "load-before-update"
MSA_DENSE_FALLBACK = "msa-dense-fallback"
LOST_WINDOW = "lost-window"
RECURRENT_NEGATIVE = "recurrent-negative-position"
COMPRESSED_SHIFT = "compressed-shift"
ERASE_BEFORE_UPDATE = "erase-before-update"
SHARED_STATE_SHIFT = "shared-state-shift"
STATE_COPY_TOO_LONG = "state-copy-too-long"
WINDOW_IGNORED = "window-ignored"

QUIRKS = {
    SEQ_DIV_REVERSED: "`seq_div` rotates keys the wrong way",
    YARN_SHIFT_GAIN: "every shift multiplies every cached key by YaRN's gain again",
    TRIAL_EVICTS: "trying out a batch's placement drops cells that are still in the window",
    FAILED_DECODE_HEAD: "a failed decode gives a stream the head of another",
    MLA_SHIFT_HADAMARD: "shifting a quantized latent cache undoes a rotation never applied",
    SAVE_BEFORE_UPDATE: "a save ignores shifts and copies that are still pending",
    SEQ_KEEP_ONE_STREAM: "`seq_keep` spares the sequences in other streams",
    RECURRENT_WILDCARD: "`seq_rm` of all sequences is refused if there is recurrent state",
    EMPTY_LOAD_KEEPS: "loading an empty sequence leaves the old one in place",
    FAILED_LOAD_RESIDUE: "a failed load empties the sequence, or leaves half of the state",
    LOAD_BEFORE_UPDATE: "a copy between streams that is still pending is made after a load",
    MSA_DENSE_FALLBACK: "MSA reads every token without flash attention, or in a shared cache",
    LOST_WINDOW: "a sequence goes on although its window or state is missing",
    RECURRENT_NEGATIVE: "a recurrent state shifted below position 0 stays, and cannot be removed",
    COMPRESSED_SHIFT: "a compressed cache that cannot shift lets its window be shifted, wrongly",
    ERASE_BEFORE_UPDATE: "a copy of a sequence loses its blocks if the original is removed",
    SHARED_STATE_SHIFT: "shifting a copy moves the recurrent state of its source in another stream",
    STATE_COPY_TOO_LONG: "a copy of the start of a sequence gets the recurrent state of its end",
    WINDOW_IGNORED: "every token is attended to, though the file gives a sliding window",
}


def parse_quirks(names: str | Iterable[str], known: Collection[str] = QUIRKS) -> frozenset[str]:
    if isinstance(names, str):
        names = known if names == "upstream" else [names]
    if not isinstance(names, Iterable):
        raise InvalidArgument(f"quirks must be a name or several, not {names!r}")
    chosen = frozenset(names)
    for name in chosen.difference(known):
        raise InvalidArgument(f"unknown quirk {name!r}; the quirks are {', '.join(known)}")
    return chosen
