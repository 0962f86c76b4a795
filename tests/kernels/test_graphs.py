import gc
import tracemalloc
import weakref

import numpy as np
from support.checks import assert_same_bits

from refengine import Context
from refengine.kernels.api import kernel_set
from refengine.kernels.formats import Tensor


def test_graphs_of_every_size_hold_little_memory(tiny):
    model = tiny(metadata={"block_count": 8, "feed_forward_length": 4096})

    def decode_every_size(ctx):
        for n_tokens in [*range(1, 17)] * 2:
            ctx.memory.clear()
            ctx.decode(range(n_tokens))

    decode_every_size(Context(model, n_threads=1))  # compiling and packing take memory too
    ctx = Context(model, n_threads=1)
    tracemalloc.start()
    try:
        decode_every_size(ctx)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 6e6  # with an array for every result, the feed-forward layers alone take 53e6


def test_a_result_lasts_as_long_as_any_view_of_it():
    table = Tensor.of(np.random.default_rng(0).normal(size=(20, 32)).astype(np.float32))

    def passes(ops):
        def forward(ids):
            half = ops.get_rows(table, ids).reshape(len(ids), 2, 16)[:, 1]
            repeated = np.broadcast_to(ops.sigmoid(ops.get_rows(table, ids))[:, :1], half.shape)
            for _ in range(4):  # these would overwrite any buffer that was lent again too early
                x = ops.get_rows(table, ids)
                ops.mul(x, 3.0)
            return ops.concatenate(half, repeated, x[:, ::-1])

        batches = [[1, 2, 3], [4, 5, 6, 7], [8, 9, 10], [11, 12, 13, 14]]
        return np.concatenate([ops.run(forward, np.int32(ids)).copy() for ids in batches])

    assert_same_bits(passes(kernel_set("fast", 1)), passes(kernel_set("spec")))


def test_graphs_do_not_keep_their_kernel_set_alive(each_kind):
    ctx = Context(each_kind.load()[0], n_threads=1)
    ctx.decode([1])
    kernels = weakref.ref(ctx.kernels)
    gc.disable()
    try:
        del ctx
        assert kernels() is None
    finally:
        gc.enable()
