"""A scenario: a tiny model, context options, steps, and what upstream answered to each."""

from collections.abc import Iterable
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field, model_validator

from .documents import Provenance, Strict
from .seeded import seeded_bytes
from .tiny import TinyModel

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class CellRun(Strict):
    """Used cells that follow each other in a stream, free ones aside, with the same sequences."""

    stream: int
    seqs: list[int]
    pos: str


class Answer(Strict):
    """Lists of numbers are written as ranges, "0-3,7". Dictionaries are by the name of a cache.

    Cells are numbered stream * size + index. Whatever is left out is not checked.
    """

    returns: bool | int | None = None
    slots: dict[str, list[str]] | None = None  # for each micro-batch, the cells it was given
    masks: dict[str, list[str]] | None = None  # for each token, in that order, the cells it saw
    cells: dict[str, list[CellRun]] | None = None
    pos_min: list[int] | None = None  # for each sequence
    pos_max: list[int] | None = None
    logits: list[list[float]] | None = None


class Run(Strict):
    """Tokens of one sequence, or shared by several: `tokens` themselves, or `count` seeded ones."""

    seq: Int32 | Annotated[list[Int32], Field(min_length=1)] = 0
    tokens: list[Int32] | None = None
    count: Annotated[int, Field(ge=0, le=2**16)] | None = None
    pos: Int32 | None = None  # of the first; left out, the sequence continues
    logits: Literal["last", "all", "none"] = "last"

    @model_validator(mode="after")
    def _one_source(self) -> "Run":
        if (self.tokens is None) == (self.count is None):
            raise ValueError("give either tokens or count")
        return self

    @property
    def seqs(self) -> list[int]:
        return self.seq if isinstance(self.seq, list) else [self.seq]

    def ids(self, step: int, run: int, n_vocab: int) -> list[int]:
        if self.tokens is not None:
            return self.tokens
        return [byte % n_vocab for byte in seeded_bytes(f"{step} {run}", self.count or 0)]


class Decode(Strict):
    op: Literal["decode"]
    batch: list[Run]
    expect: Answer | None = None


# The other steps are llama.h's `llama_memory_*` calls, with their fields in its order.


class SeqRm(Strict):
    op: Literal["seq_rm"]
    seq: Int32
    p0: Int32 = -1
    p1: Int32 = -1
    expect: Answer | None = None


class SeqCp(Strict):
    op: Literal["seq_cp"]
    seq_src: Int32
    seq_dst: Int32
    p0: Int32 = -1
    p1: Int32 = -1
    expect: Answer | None = None


class SeqKeep(Strict):
    op: Literal["seq_keep"]
    seq: Int32
    expect: Answer | None = None


class SeqAdd(Strict):
    op: Literal["seq_add"]
    seq: Int32
    p0: Int32 = -1
    p1: Int32 = -1
    delta: Int32
    expect: Answer | None = None


class SeqDiv(Strict):
    op: Literal["seq_div"]
    seq: Int32
    p0: Int32 = -1
    p1: Int32 = -1
    d: Int32
    expect: Answer | None = None


class Clear(Strict):
    op: Literal["clear"]
    data: bool = False
    expect: Answer | None = None


class CanShift(Strict):
    op: Literal["can_shift"]
    expect: Answer | None = None


Step = Decode | SeqRm | SeqCp | SeqKeep | SeqAdd | SeqDiv | Clear | CanShift


def arguments(step: Step) -> list[int]:
    return list(step.model_dump(exclude={"op", "expect"}).values())


class Options(Strict):
    n_ctx: Annotated[int, Field(gt=0, le=2**17)] = 256
    n_batch: Int32 = 2048
    n_ubatch: Int32 = 512
    n_seq_max: Int32 = 1
    kv_unified: bool = False
    swa_full: bool = True
    # Unlike a Context's, these defaults keep upstream in float32 throughout, where its noise is
    # lowest. Its flash attention would round even an F32 cache to F16.
    type_k: str = "f32"
    type_v: str = "f32"
    flash_attn: bool = False


class Scenario(Strict):
    format: Literal["refengine-scenario"]
    version: Literal[1]
    about: str = ""
    model: TinyModel = TinyModel()
    context: Options = Options()
    quirks: list[str] = []  # the defects of upstream that these steps run into
    steps: Annotated[list[Annotated[Step, Field(discriminator="op")]], Field(min_length=1)]
    recorded: Provenance | None = None


def ranges(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 3, 7] -> "0-3,7". The order is kept."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


def cell_runs(cells: Iterable[tuple[int, tuple[int, ...], int]]) -> list[CellRun]:
    """From (stream, sequences, position) in the order of the cells."""
    return [
        CellRun(stream=stream, seqs=list(seqs), pos=ranges(pos for _, _, pos in run))
        for (stream, seqs), run in groupby(cells, lambda cell: cell[:2])
    ]
