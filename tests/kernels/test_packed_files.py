"""Packed weights that are kept on disk."""

import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import Context, InvalidArgument, Model
from refengine.kernels.fast import packed_files, packing
from refengine.weights.gguf_file import GgufFile


@pytest.fixture
def path(model, tmp_path, monkeypatch):
    monkeypatch.setenv("REFENGINE_KEEP_PACKED", "1")
    monkeypatch.setattr(packed_files, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(packed_files, "_LEAST_BYTES", 0)
    (tmp_path / "model.gguf").write_bytes(model.path.read_bytes())
    return tmp_path / "model.gguf"


def logits(path, kernels="fast"):
    return Context(Model.load(path), kernels=kernels).decode([1, 2, 3])


def kept(path):
    return sorted(path.parent.glob("packed/*/*/*"))


def test_a_second_start_packs_nothing(path, monkeypatch):
    assert_same_bits(logits(path), logits(path, "spec"))
    monkeypatch.delattr(packing, "_pack_matrix")
    assert_same_bits(logits(path), logits(path, "spec"))


def test_a_model_that_is_changed_in_place_replaces_its_files(path):
    before, old_files = logits(path), kept(path)
    file, name = GgufFile(path), "blk.0.attn_q.weight"
    row = file.tensor(name, *file.shape(name)).data[0].tobytes()
    with path.open("r+b") as stream:
        stream.seek(path.read_bytes().index(row))
        stream.write(bytes(len(row)))
    assert not np.array_equal(logits(path, "spec"), before)
    assert_same_bits(logits(path), logits(path, "spec"))
    assert len(kept(path)) == len(old_files) > 0
    assert not set(kept(path)) & set(old_files)


@pytest.mark.parametrize("n_bytes", [0, 100])
def test_a_file_that_is_cut_short_is_made_again(path, n_bytes):
    expected, whole = logits(path), kept(path)[0].read_bytes()
    kept(path)[0].write_bytes(whole[:n_bytes])
    assert_same_bits(logits(path), expected)
    assert kept(path)[0].read_bytes() == whole


def test_it_runs_where_nothing_can_be_written(path, monkeypatch):
    errors = []
    monkeypatch.setattr(packed_files, "warn_not_kept", errors.append)
    (path.parent / "packed").touch()
    assert_same_bits(logits(path), logits(path, "spec"))
    assert errors


def test_nothing_is_kept_unless_it_is_asked_for(path, monkeypatch):
    monkeypatch.delenv("REFENGINE_KEEP_PACKED")
    logits(path)
    assert not kept(path)
    monkeypatch.setenv("REFENGINE_KEEP_PACKED", "yes")
    with pytest.raises(InvalidArgument, match="REFENGINE_KEEP_PACKED is 'yes'"):
        logits(path)
