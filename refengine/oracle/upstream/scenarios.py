"""Playing a scenario on upstream, and watching what it does.

llama.h does not show slots or masks. But they are inputs of the compute graph, and the
evaluation callback is shown every node before it runs. The cells come from saved state.
"""

import ctypes
import io
import os
import struct
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import llama_cpp as llama
import numpy as np

from refengine.kernels.formats import F16

from ..documents import Provenance
from ..scenario import Answer, Decode, Scenario, arguments, cell_runs, ranges
from .library import GgmlTensor, TensorPointer, ggml, provenance
from .session import Entry, Session


def play(scenario: Scenario, model: Path) -> tuple[list[Answer], Provenance]:
    os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"  # or flash attention's mask has no column per cell
    watcher, answers = _Watcher(), []
    with closing(Session(model, scenario.context, 1, watcher)) as session:
        watcher.stream_size = llama.llama_n_ctx_seq(session.ctx)
        seqs = range(scenario.context.n_seq_max)
        for index, step in enumerate(scenario.steps):
            answer = Answer()
            if isinstance(step, Decode):
                watcher.slots, watcher.masks = [], []
                answer.returns, logits = session.decode(list(_entries(session, step, index)))
                if answer.returns == 0:
                    answer.slots = {"base": [ranges(slots) for slots in watcher.slots]}
                    answer.masks = {"base": [ranges(seen) for seen in watcher.masks]}
                    # str() gives a float32's shortest digits that still read back exactly.
                    answer.logits = [[float(str(value)) for value in row] for row in logits]
            elif (result := session.call(step.op, *arguments(step))) is not None:
                answer.returns = result
            answer.cells = {"base": cell_runs(_saved_cells(session.state()))}
            answer.pos_min = [session.call("seq_pos_min", seq) for seq in seqs]
            answer.pos_max = [session.call("seq_pos_max", seq) for seq in seqs]
            answers.append(answer)
    return answers, provenance("1 thread, LLAMA_KV_ROWS_DISABLE=1")


def _entries(session: Session, step: Decode, index: int) -> Iterator[Entry]:
    following: dict[int, int] = {}
    for i, run in enumerate(step.batch):
        ids, start, first = run.ids(index, i, session.n_vocab), run.pos, run.seqs[0]
        if start is None and first in following:
            start = following[first]
        elif start is None:  # asking about an unknown sequence would abort; decoding it will not
            known = 0 <= first < llama.llama_n_seq_max(session.ctx)
            start = session.call("seq_pos_max", first) + 1 if known else 0
        for n, id in enumerate(ids):
            wanted = run.logits == "all" or (run.logits == "last" and n == len(ids) - 1)
            following |= dict.fromkeys(run.seqs, start + n + 1)
            yield id, start + n, run.seqs, wanted


class _Watcher:
    def __init__(self) -> None:
        self.stream_size = 0
        self.slots: list[list[int]] = []
        self.masks: list[list[int]] = []

    def __call__(self, address: int, is_asking: bool, _: object) -> bool:
        node = ctypes.cast(address, TensorPointer).contents
        op = ggml.ggml_op_name(node.op)
        if op == b"SET_ROWS" and node.view_src.contents.name == b"cache_k_l0":
            self.slots.append(node.src[1].contents.array(np.int64).tolist())
        elif op in (b"SOFT_MAX", b"FLASH_ATTN_EXT") and len(self.masks) < sum(map(len, self.slots)):
            self._read_mask(node.src[1 if op == b"SOFT_MAX" else 3].contents)
        return False  # we want no node's result, so the graph runs as it always does

    def _read_mask(self, mask: GgmlTensor) -> None:
        n_columns, n_rows, _, n_streams = mask.ne
        values = mask.array(np.float16 if mask.type == F16 else np.float32)
        rows = values.reshape(n_streams, n_rows, n_columns)[:, : len(self.slots[-1]) // n_streams]
        for slot, row in zip(self.slots[-1], rows.reshape(-1, n_columns), strict=True):
            stream_start = slot - slot % self.stream_size
            self.masks.append((stream_start + np.flatnonzero(row == 0)).tolist())


def _saved_cells(state: bytes) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """(stream, sequences, position) of each used cell, in the order of the cells."""
    file = io.BytesIO(state)

    def read(layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

    file.read(*read("I"))  # the architecture's name
    for stream in range(*read("I")):
        (n_cells,) = read("I")
        if n_cells == 0:
            continue
        for _ in range(n_cells):
            pos, n_seqs = read("iI")
            yield stream, read(f"{n_seqs}i"), pos
        v_transposed, n_layers, _, _ = read("4I")
        for tensor in range(2 * n_layers):
            transposed = v_transposed and tensor >= n_layers
            _, *sizes = read("iII" if transposed else "iQ")
            file.seek(n_cells * int(np.prod(sizes)), io.SEEK_CUR)
