import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refengine
from refengine.kernels import View, copy, dequantize, quantize
from refengine.kernels.formats import FORMATS


@st.composite
def windows(draw, format, counts):
    """A permuted, strided view of random bytes, and NumPy's view of the same blocks."""
    order = draw(st.permutations(range(4)))
    steps = [draw(st.integers(1, 2)) for _ in counts]
    padded = [counts[axis] * steps[axis] + draw(st.integers(0, 1)) for axis in order]
    n_bytes = math.prod(padded) * format.block_bytes
    buffer = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 256, n_bytes, np.uint8)
    blocks = buffer.reshape(*padded, -1).transpose(*np.argsort(order), 4)
    blocks = blocks[tuple(slice(0, n * step, step) for n, step in zip(counts, steps, strict=True))]
    shape = (*counts[:3], counts[3] * format.block_size)
    return View(buffer, format.name, shape, blocks.strides[:4]), blocks


@given(st.data(), st.sampled_from(list(FORMATS.values())), st.tuples(*[st.integers(1, 3)] * 4))
def test_whole_blocks_move_in_row_major_order(data, format, counts):
    source, source_blocks = data.draw(windows(format, counts))
    target, target_blocks = data.draw(windows(format, data.draw(st.permutations(counts))))
    before = target.buffer.copy()
    target_blocks[...] = source_blocks.reshape(target_blocks.shape)
    expected, target.buffer[:] = target.buffer.copy(), before
    copy(source, target)
    np.testing.assert_array_equal(target.buffer, expected)


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if FORMATS[name].writable and name != "q8_k"]
)
def test_f32_converts_to_and_from_every_type(name):
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    stored, back = quantize(np.zeros(192), name), np.zeros(192, np.float32)
    copy(View(x.ravel().view(np.uint8), "f32", (3, 64), (4, 12)), View(stored, name, (192,)))
    np.testing.assert_array_equal(stored, quantize(x.T, name, runtime=True).ravel())
    copy(View(stored, name, (6, 32)), View(back.view(np.uint8), "f32", (192,)))
    np.testing.assert_array_equal(back, dequantize(stored, name))


def test_contiguous_views_take_one_memory_copy(monkeypatch):
    monkeypatch.delattr("refengine.kernels.fast.copying.move_pieces")
    source, target = np.arange(216, dtype=np.uint8), np.zeros(216, np.uint8)
    copy(View(source, "q4_0", (2, 3, 1, 64), (108, 36, 18, 18)), View(target, "q4_0", (12, 32)))
    np.testing.assert_array_equal(target, source)


def test_overlapping_views_read_before_they_write():
    x = np.arange(9, dtype=np.float32)
    copy(View(x.view(np.uint8), "f32", (3, 3)), View(x.view(np.uint8), "f32", (3, 3), (4, 12)))
    assert x.tolist() == [0, 3, 6, 1, 4, 7, 2, 5, 8]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (("q8_0", (64,)), "cannot copy q8_0 to q4_0"),
        (("q4_0", (4, 16)), "16 values cuts a q4_0 block"),
        (("q4_0", (2, 32), (20, 18)), "cut a q4_0 block"),
        (("q4_0", (64,), None, 9), "cut a q4_0 block"),
        (("q4_0", (2, 32), (180, 18)), "ends at byte 198 of a buffer of 180"),
        (("q4_0", (2, 32), (-18, 18), 18), "none negative"),
        (("q4_0", (96,)), "96 values and the target 64"),
        (("q4_0", (1, 1, 1, 1, 64)), "1 to 4 sizes"),
    ],
)
def test_a_bad_view_is_named_and_nothing_is_written(source, message):
    target = np.zeros(36, np.uint8)
    with pytest.raises(refengine.Error, match=message):
        copy(View(np.ones(180, np.uint8), *source), View(target, "q4_0", (64,)))
    assert not target.any()


@pytest.mark.parametrize("offset", [0, 34, 3 * 34])
def test_a_copy_large_enough_to_be_streamed(offset):
    n_rows, row = 17_000, 31 * 34
    source = np.random.default_rng(0).integers(256, size=(n_rows, 2, row), dtype=np.uint8)
    target, shape = np.zeros((n_rows, row + 4 * 34), np.uint8), (n_rows, 31 * 32)
    read = View(source.ravel(), "q8_0", shape, (2 * row, 34))
    copy(read, View(target.ravel(), "q8_0", shape, (target.strides[0], 34), offset))
    assert np.array_equal(target, np.pad(source[:, 0], ((0, 0), (offset, 4 * 34 - offset))))
