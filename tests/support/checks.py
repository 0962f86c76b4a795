import numpy as np


def assert_same_bits(a, b):
    assert a.shape == b.shape
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


def snapshot(ctx):
    """All that a context holds: bookkeeping, deferred work and the bytes of every cell."""
    state = []
    for leaf in ctx.memory._leaves.values():
        state += [
            list(leaf.pending_copies),
            [(cells.head, cells.has_shift) for cells in leaf.streams],
        ]
        state += [(s.keys.data.tobytes(), s.values.data.tobytes()) for s in leaf.layers.values()]
    return ctx.memory.cells(), state
