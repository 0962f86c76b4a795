"""What a checkpoint says is honoured or refused, and its conversion is not reused once stale."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import save_file
from support.models import CONFIG, hf_weights, split_weights, write_hf_folder

from refengine import Context, Generator, InvalidArgument, Model, ModelError, kernels
from refengine.text.sampling import recommended_sampling
from refengine.weights import hub
from refengine.weights.convert import describe
from refengine.weights.hub import find_gguf

INDEX = "model.safetensors.index.json"
OLD = {name: 2 * values for name, values in hf_weights().items()}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("refengine.system.kept_files.cache_folder", lambda: tmp_path / "cache")


@pytest.mark.parametrize(
    "shards",
    [
        [],
        ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"],
        ["model.safetensors-00001-of-00002.safetensors", "rest/b.safetensors"],
    ],
)
def test_other_weights_in_the_folder_are_not_read(hf_folder, talking_model, shards):
    if shards:
        split_weights(hf_folder, *shards)
    kept = find_gguf(hf_folder, "f32")
    for name in "model_old.safetensors", "model-00001-of-00001.safetensors":
        save_file(OLD, hf_folder / name)
    assert find_gguf(hf_folder, "f32") == kept
    kept.unlink()
    assert find_gguf(hf_folder, "f32").read_bytes() == talking_model.read_bytes()


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"x": "../outside.safetensors"}, "not a file inside the model's folder"),
        ({"x": "rest/../../outside.safetensors"}, "not a file inside the model's folder"),
        ({"x": "OUTSIDE"}, "not a file inside the model's folder"),
        ({"x": "a\0"}, "not a file inside the model's folder"),
        ({"x": ""}, "shard 1 is missing"),
        ({"x": "a.safetensors", "y": "absent.safetensors"}, "shard 2 is missing: absent"),
        ({"x": "a.safetensors", "y": "old.safetensors"}, "is also in another shard"),
        ({}, "weight_map"),
    ],
)
def test_a_bad_index(hf_folder, weight_map, message):
    split_weights(hf_folder, "a.safetensors")
    save_file(OLD, hf_folder / "old.safetensors")
    save_file(OLD, outside := hf_folder.parent / "outside.safetensors")
    weight_map = {key: name.replace("OUTSIDE", str(outside)) for key, name in weight_map.items()}
    (hf_folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ModelError, match=message):
        find_gguf(hf_folder)


def test_the_index_decides_unless_its_shards_are_gone(hf_folder, talking_model):
    whole = (hf_folder / "model.safetensors").read_bytes()
    split_weights(hf_folder, "a.safetensors")
    save_file(OLD, hf_folder / "model.safetensors")
    assert (kept := find_gguf(hf_folder, "f32")).read_bytes() == talking_model.read_bytes()
    (hf_folder / "a.safetensors").unlink()
    (hf_folder / "model.safetensors").write_bytes(whole)
    assert find_gguf(hf_folder, "f32").read_bytes() == talking_model.read_bytes()
    assert not kept.exists()  # the new conversion has replaced it


def test_shards_of_two_models_without_an_index(hf_folder):
    split_weights(hf_folder, "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
    save_file(OLD, hf_folder / "model-00001-of-00001.safetensors")
    (hf_folder / INDEX).unlink()
    with pytest.raises(ModelError, match="shards of several models"):
        find_gguf(hf_folder)


def test_a_shard_that_is_replaced_by_one_of_its_size_and_date(hf_folder):
    split_weights(hf_folder, "a.safetensors")
    before, stamp = find_gguf(hf_folder, "f32").read_bytes(), (hf_folder / "a.safetensors").stat()
    save_file(OLD, hf_folder / "a.safetensors")
    os.utime(hf_folder / "a.safetensors", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert find_gguf(hf_folder, "f32").read_bytes() != before


@pytest.mark.parametrize(
    ("module", "source"), [(hub, "hf_families.py"), (kernels, "spec/quantize.py")]
)
def test_a_conversion_does_not_outlive_its_code(hf_folder, tmp_path, monkeypatch, module, source):
    kept, package = find_gguf(hf_folder, "f32"), Path(module.__file__).parent
    for is_edited in False, True:
        copy = shutil.copytree(
            package, tmp_path / str(is_edited), ignore=shutil.ignore_patterns("__pycache__", "*.so")
        )
        (copy / source).write_text((copy / source).read_text() + "pass\n" * is_edited)
        monkeypatch.setattr(module, "__file__", str(copy / "__init__.py"))
        assert (find_gguf(hf_folder, "f32") != kept) == is_edited


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "phi3", "smollm3"])
@pytest.mark.parametrize(
    "setting",
    [
        {"is_causal": False},
        {"is_causal": None},  # to transformers, this is false
        {"use_bidirectional_attention": True},
        {"is_encoder_decoder": True},
        {"architectures": ["LlamaBidirectionalModel"]},
        {"architectures": ["Qwen3ForSequenceClassification"]},
        {"auto_map": {"AutoModel": "modeling_qwen.Qwen2Model"}},
        {"quantization_config": {"quant_method": "fp8"}},
        {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}},
        {"configuration_files": ["config.4.0.0.json"]},
        {"transformers_weights": "other.safetensors"},
        {"attention_chunk_size": 8},
        {"kv_sharing_modes": ["own", "reuse"]},
        {"layer_types": ["chunked_attention"] * 2},
    ],
    ids=str,
)
def test_what_no_decoder_can_honour_is_refused_by_name(hf_folder, family, setting):
    (hf_folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": family} | setting))
    with pytest.raises(ModelError, match=rf"config\.json: {next(iter(setting))}"):
        describe(hf_folder)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"sliding_window": 8}, "sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gemma3", "text_config": CONFIG, "is_causal": False}, "is_causal"),
        ({"model_type": "gpt2", "is_causal": False}, "is_causal"),
    ],
)
def test_what_one_family_cannot_honour(hf_folder, settings, key):
    with pytest.raises(ModelError, match=rf"config\.json: .*{key}"):
        describe(write_hf_folder(hf_folder, **settings))


PHI_CODE = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoTokenizer": "Xenova/gpt-4o"}
PHI_CODE["AutoModelForCausalLM"] = "microsoft/Phi-3--modeling_phi3.Phi3ForCausalLM"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"architectures": ["LLaMAForCausalLM"], "sliding_window": None}),
        ("llama", {"partial_rotary_factor": 1.0, "is_causal": True, "sliding_window": 2048}),
        ("qwen2", {"architectures": ["Qwen2Model"], "sliding_window": 8}),
        ("phi3", {"auto_map": PHI_CODE}),
    ],
)
def test_settings_that_change_nothing(hf_folder, family, settings):
    usual = describe(write_hf_folder(hf_folder, model_type=family))[1]
    assert describe(write_hf_folder(hf_folder, model_type=family, **settings))[1] == usual


def asking(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


UNFILTERED = {"temp": 1, "top_k": 50, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"eos_token_id": 1, "max_length": 4096, "temperature": None}, {}),
        ({"do_sample": True}, UNFILTERED),
        ({"temperature": 0.6, "top_p": 0.9}, UNFILTERED | {"temp": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6, "top_p": 0.9}, {"temp": 0, "top_p": 0.9}),
        ({"repetition_penalty": 1.05}, {"repeat_penalty": 1.05, "repeat_last_n": 2048}),
        ({"repetition_penalty": 1.0}, {"repeat_penalty": 1}),
    ],
)
def test_llamas_sampling_is_read_from_either_file(hf_folder, settings, options):
    assert recommended_sampling(describe(write_hf_folder(hf_folder, **settings))[1]) == options
    write_hf_folder(hf_folder, top_k=3)  # which counts for nothing beside the newer file
    assert recommended_sampling(describe(asking(hf_folder, **settings))[1]) == options


def written(folder, **options):
    completion = Generator(Context(Model.load(folder, "f32"))).complete("hello", 8, **options)
    completion.read()
    return completion.tokens


def test_each_listed_ending_ends_the_text_and_suppressed_tokens_are_not_drawn(hf_folder):
    first, *_ = usual = written(asking(hf_folder, do_sample=False))
    assert len(usual) == 8
    assert written(asking(hf_folder, do_sample=False, eos_token_id=[1, 7, 8, first])) == []
    others = written(asking(hf_folder, do_sample=False, suppress_tokens=[first, 10**12]))
    assert len(others) == 8 and first not in others


def test_a_preference_that_we_lack_is_refused_only_if_it_is_relied_on(hf_folder):
    usual = written(hf_folder, temp=0)
    asking(hf_folder, num_beams=4, no_repeat_ngram_size=3, min_length=0, bad_words_ids=[])
    with pytest.raises(InvalidArgument, match="asks for num_beams and no_repeat_ngram_size, which"):
        written(hf_folder)
    assert written(hf_folder, temp=0) == usual
