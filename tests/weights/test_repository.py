"""The hub's real client, against a hub that works, is slow, or accepts and never answers."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support.hub import Hub
from support.models import split_weights

from refengine import ModelError
from refengine.weights import repository
from refengine.weights.gguf_file import GgufFile
from refengine.weights.hub import find_gguf

GGUFS = {"m-Q8_0.gguf": b"eight", "m-Q4_K_M.gguf": b"four", "README.md": b"about"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            monkeypatch.setenv(name, str(value))
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("refengine.system.kept_files.cache_folder", lambda: tmp_path / "cache")
        monkeypatch.setattr(repository, "cache_folder", lambda: tmp_path / "cache")
        yield hub


def silence(hub, monkeypatch):
    hub.delay = None
    monkeypatch.setattr(repository, "SHORT_WAIT", 0.05)
    monkeypatch.setattr(repository, "LONG_WAIT", 0.05)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 0.05)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("name", "quantize", "is_checkpoint"),
    [
        ("owner/name", None, False),
        ("owner/name:Q8_0", None, False),
        ("owner/name/m-Q8_0.gguf", None, False),
        ("owner/name", None, True),
        ("owner/name", "f32", True),
    ],
)
def test_a_downloaded_model_needs_no_answer(
    hub, hf_folder, monkeypatch, name, quantize, is_checkpoint
):
    hub.files = GGUFS | (files_of(hf_folder) if is_checkpoint else {})
    found = find_gguf(name, quantize)
    silence(hub, monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10**9)
    assert find_gguf(name, quantize) == found


def test_the_command_ends_though_its_question_is_never_answered(hub, talking_model):
    hub.files = {"m-F32.gguf": talking_model.read_bytes()}
    find_gguf("owner/name")
    hub.delay = None
    command = [sys.executable, "-m", "refengine", "info", "owner/name"]
    patient = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(10**9)}
    done = subprocess.run(command, env=patient, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "llama" in done.stdout, done.stderr


def test_a_slow_hub_serves_a_first_download(hub, monkeypatch):
    monkeypatch.setattr(repository, "SHORT_WAIT", 0.01)
    hub.files, hub.delay = GGUFS, 0.05
    assert find_gguf("owner/name:Q8_0").read_bytes() == b"eight"
    assert find_gguf("owner/name").read_bytes() == b"four"


def test_a_silent_hub_and_no_download(hub, monkeypatch):
    silence(hub, monkeypatch)
    with pytest.raises(ModelError, match="Hugging Face did not supply it"):
        find_gguf("owner/name")


def test_a_new_commit_is_downloaded(hub):
    hub.files = GGUFS
    find_gguf("owner/name")
    hub.files = GGUFS | {"m-Q4_K_M.gguf": b"better"}
    assert find_gguf("owner/name").read_bytes() == b"better"


@pytest.mark.parametrize(
    ("more", "name", "missing"),
    [
        ({}, "owner/name", "m-Q4_K_M.gguf"),
        ({"a-Q8_0.gguf": b"first"}, "owner/name:Q8_0", "a-Q8_0.gguf"),
        ({"config.json": b"{}", "model.safetensors": b"x"}, "owner/name", "config.json"),
    ],
)
def test_what_was_downloaded_does_not_change_what_a_name_means(
    hub, monkeypatch, more, name, missing
):
    hub.files = GGUFS | more
    find_gguf("owner/name/m-Q8_0.gguf")
    silence(hub, monkeypatch)
    with pytest.raises(ModelError, match=f"{missing} is missing"):
        find_gguf(name)


def test_a_download_without_its_listing(hub, tmp_path, monkeypatch):
    """As other programs leave one."""
    hub.files = GGUFS
    found = find_gguf("owner/name:Q8_0")
    shutil.rmtree(tmp_path / "hub/models--owner--name/trees")
    moved = (tmp_path / "hub").rename(tmp_path / "moved")  # the client remembers listings by path
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(moved))
    silence(hub, monkeypatch)
    assert find_gguf("owner/name/m-Q8_0.gguf").name == found.name
    with pytest.warns(match=r"did not say which files .*m-Q8_0\.gguf is taken"):
        find_gguf("owner/name:Q8_0")
    with pytest.raises(ModelError, match="did not supply it"):
        find_gguf("owner/name")


def test_only_the_weights_in_the_index_are_downloaded(hub, hf_folder):
    split_weights(hf_folder, "a.safetensors", "b.safetensors")
    wanted = files_of(hf_folder)
    hub.files = wanted | {"model_old.safetensors": b"old", "consolidated.safetensors": b"same"}
    assert "output_norm.weight" in GgufFile(find_gguf("owner/name"))
    assert sorted(hub.downloads) == sorted(wanted)


def test_an_interrupted_download_of_shards_is_finished(hub, hf_folder, tmp_path):
    split_weights(hf_folder, "a.safetensors", "b.safetensors")
    hub.files = files_of(hf_folder)
    find_gguf("owner/name")
    next(tmp_path.glob("hub/*/snapshots/*/b.safetensors")).resolve().unlink()
    hub.downloads.clear()
    find_gguf("owner/name")
    assert hub.downloads == ["b.safetensors"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": {"model_type": "t5"}}, "'t5' cannot be converted"),
        ({"adapter_config.json": {}}, "an adapter is not converted"),
    ],
)
def test_a_refusal_comes_before_the_weights(hub, hf_folder, changes, message):
    hub.files = files_of(hf_folder) | {k: json.dumps(v).encode() for k, v in changes.items()}
    with pytest.raises(ModelError, match=message):
        find_gguf("owner/name")
    assert "model.safetensors" not in hub.downloads


def test_a_download_that_cannot_be_kept(hub, tmp_path):
    for name in "hub", "cache":
        (tmp_path / name).touch()
    hub.files = GGUFS
    with pytest.warns(match="nothing is kept"):
        assert find_gguf("owner/name").read_bytes() == b"four"
