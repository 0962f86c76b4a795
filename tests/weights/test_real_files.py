"""Models as people really have them."""

import shutil

import pytest
from safetensors.numpy import save_file
from support.checks import assert_same_bits
from support.models import hf_weights, rewritten

from refengine import Context, Model, ModelError, Tokenizer

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def assert_same_model(source, expected, **options):
    models = Model.load(source, **options), Model.load(expected)
    assert_same_bits(*(Context(model).decode([1, 2, 3]) for model in models))


@pytest.fixture
def shards(talking_model, tmp_path):
    rewritten(talking_model, tmp_path / "mon modèle.gguf", split_max_tensors=8)
    return sorted(tmp_path.glob("*.gguf"))


def test_a_split_model_is_the_same_model(shards, talking_model):
    assert len(shards) == 3
    assert_same_model(shards[0], talking_model)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shards: shards[1].unlink(), "shard 2 of 3 is missing: mon modèle-00002-of-00003"),
        (lambda shards: shards[2].write_text(POINTER), "00003-of-00003.gguf: a Git LFS pointer"),
        (lambda shards: shutil.copy(shards[1], shards[2]), "is not shard 3 of this model"),
        (lambda s: s[1].write_bytes(s[1].read_bytes()[:-99]), "truncated.*00002-of-00003"),
        (lambda shards: shards.reverse(), "shard 3 of 3; name the first"),
    ],
)
def test_a_bad_shard_is_named(shards, damage, message):
    damage(shards)
    with pytest.raises(ModelError, match=message):
        Model.load(shards[0])


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_any_alignment(talking_model, tmp_path, alignment):
    path = rewritten(talking_model, tmp_path / "a.gguf", {"general.alignment": alignment})
    assert_same_model(path, talking_model)


def test_a_file_of_only_a_vocabulary(talking_model, tmp_path):
    path = rewritten(talking_model, tmp_path / "vocab.gguf", tensors=False)
    assert Tokenizer.load(path).encode("hello") == Tokenizer.load(talking_model).encode("hello")
    with pytest.raises(ModelError, match=r"token_embd\.weight is missing"):
        Model.load(path)


def test_sharded_safetensors(hf_folder, talking_model, tmp_path, monkeypatch):
    monkeypatch.setenv("REFENGINE_CACHE", str(tmp_path))
    (hf_folder / "model.safetensors").unlink()
    paths = [hf_folder / f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    for i, path in enumerate(paths):
        save_file(dict(list(hf_weights().items())[i::2]), path)
    assert_same_model(hf_folder, talking_model, quantize="f32")
    paths[1].write_text(POINTER)
    with pytest.raises(ModelError, match="a Git LFS pointer"):
        Model.load(hf_folder)
    paths[1].unlink()
    with pytest.raises(ModelError, match="shard 2 is missing"):
        Model.load(hf_folder)


def test_a_gguf_in_a_hugging_face_repository(talking_model, model, tmp_path, monkeypatch):
    """The real client, offline, on a cache as other programs leave it, without a listing."""
    repository = tmp_path / "models--owner--name"
    files = repository / "snapshots" / ("0" * 40)
    for folder in files / "big", repository / "refs":
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text("0" * 40)
    shutil.copy(model.path, files / "name-BF16.gguf")
    shutil.copy(talking_model, files / "name-F16.gguf")
    rewritten(talking_model, files / "big" / "name.Q4_K_M.gguf", split_max_tensors=8)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    for name in "/name-F16.gguf", "/big/name.Q4_K_M-00002-of-00003.gguf":
        assert_same_model(f"owner/name{name}", talking_model)
    for name in ":f16", ":Q4_K_M", "":
        with pytest.warns(match="did not say which files"):
            assert_same_model(f"owner/name{name}", talking_model)
    with pytest.raises(ModelError, match=r"no such GGUF file .*name-F16\.gguf"):
        Model.load("owner/name:Q8_0")
    with pytest.raises(ModelError, match="name one: owner/name:Q4_K_M"):
        Model.load("owner/name", "q8_0")
