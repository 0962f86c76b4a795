import mmap

import gguf
import numpy as np
import pytest
from support.models import patched

from refengine import Model, ModelError
from refengine.weights.gguf_file import GgufFile


def u32(value):
    return value.to_bytes(4, "little")


def test_the_scan_reads_what_the_gguf_package_reads(talking_model):
    ours, witness = GgufFile(talking_model), gguf.GGUFReader(talking_model)
    fields = {k: f.contents() for k, f in witness.fields.items() if not k.startswith("GGUF.")}
    assert {k: np.asarray(v).tolist() for k, v in ours.metadata.items()} == fields
    for tensor in witness.tensors:
        data = ours.tensor(tensor.name, *tensor.data.shape).data
        assert data.tobytes() == tensor.data.tobytes()
        assert isinstance(data.base.base.obj, mmap.mmap)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: b"", "not a GGUF file: it is empty"),
        (lambda d: b"PK\x03\x04" + d, "not a GGUF file"),
        (lambda d: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda d: d[:6], "truncated"),
        (lambda d: d[:200], "truncated"),
        (lambda d: d[:-40], "truncated: token_embd.weight ends at byte"),
        (lambda d: patched(d, b"GGUF", 0, u32(1)), "GGUF version 1"),
        (lambda d: patched(d, b"GGUF", 4, b"\xff" * 8), "tensors, and the limit is"),
        (lambda d: patched(d, b"general.architecture", 12, b"gecko"), "architecture 'gecko'"),
        (lambda d: patched(d, b"general.architecture", 0, u32(77)), "unknown type 77"),
        (lambda d: patched(d, b"blk.0.attn_q.weight", 20, u32(28)), "tensor type F64"),
        (lambda d: patched(d, b"blk.0.attn_q.weight", 20, u32(999)), "tensor type number 999"),
        (lambda d: patched(d, b"blk.0.attn_q.weight", 4, u32(32)), "has shape"),
        (
            lambda d: patched(d, b"llama.block_count", 4, u32(3)),
            "blk.2.attn_q.weight is missing",
        ),
        (lambda d: patched(d, b"llama.block_count", 4, u32(1)), "blk.1.* not implemented"),
        (lambda d: patched(d, b"llama.block_count", 0, u32(6)), "of type float, not int"),
        (lambda d: patched(d, b"attention.head_count", 4, u32(0)), "no possible size"),
        (
            lambda d: d.replace(b"embedding_length", b"embedding_lengtx"),
            "embedding_length is missing",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_fault(model, tmp_path, damage, message):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(model.path.read_bytes()))
    with pytest.raises(ModelError, match=f"bad.gguf: .*{message}"):
        Model.load(path)


def test_a_missing_file_is_named(tmp_path):
    for source in tmp_path / "absent.gguf", "models/absent.gguf", "absent":
        with pytest.raises(ModelError, match=r"absent.*No such file"):
            Model.load(source, quantize="q4_0")


def test_a_file_is_not_quantized_again(model):
    with pytest.raises(ModelError, match="applies to Hugging Face models"):
        Model.load(model.path, quantize="q4_0")
