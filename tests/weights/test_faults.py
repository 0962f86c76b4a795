"""Models whose files, or whose cache folder, are not as they should be."""

import errno
import os
import warnings

import gguf
import pytest
from support.checks import assert_same_bits

from refengine import Context, Error, Model, ModelError
from refengine.weights.convert import convert_folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REFENGINE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("fault", ["not a folder", "full disk"])
def test_a_conversion_that_cannot_be_kept(hf_folder, cache, monkeypatch, fault):
    write = gguf.GGUFWriter.write_tensor_data

    def write_unless_in_the_cache(writer, data):
        if cache in writer.path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(writer, data)

    if fault == "full disk":
        monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", write_unless_in_the_cache)
    else:
        cache.touch()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        models = [Model.load(hf_folder, type) for type in ("f16", "q8_0")]
    assert ["nothing is kept" in str(each.message) for each in said] == [True]
    assert all(model.path.is_file() for model in models)
    assert not list(cache.glob("models/*"))


def test_the_next_run_clears_a_killed_conversion(hf_folder, cache):
    kept = Model.load(hf_folder).path
    kept.with_name(".other-f16.gguf.0123abcd.partial").touch()  # nobody holds its lock
    Model.load(hf_folder)
    assert list(kept.parent.iterdir()) == [kept]


def test_a_loaded_model_outlives_the_replacing_of_its_file(hf_folder, tmp_path):
    path = tmp_path / "model.gguf"
    convert_folder(hf_folder, path, "f32")
    expected, untouched = Context(Model.load(path)).decode(range(20)), Model.load(path)
    size = path.stat().st_size
    convert_folder(hf_folder, path, "q4_0")
    assert path.stat().st_size < size
    assert_same_bits(Context(untouched).decode(range(20)), expected)


def test_a_big_endian_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "big.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with pytest.raises(ModelError, match="a big-endian GGUF"):
        Model.load(tmp_path / "big.gguf")


@pytest.mark.parametrize(("type", "message"), [("q4_k", "not written"), ("q8_k", "activations")])
def test_a_type_that_cannot_be_converted_to(hf_folder, cache, type, message):
    with pytest.raises(Error, match=message):
        Model.load(hf_folder, type)


def test_an_empty_path():
    with pytest.raises(ModelError, match="path is empty"):
        Model.load("")
