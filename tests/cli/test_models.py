"""`refengine models`, on a cache folder of the test's own."""

import fcntl
import json
import os
from pathlib import Path

import pytest

from refengine.bench.shapes import SHAPES
from refengine.bench.suite import I_QUANTS, OTHER_TYPES, TYPES
from refengine.kernels.compiled_files import CompiledFiles
from refengine.system.files import atomic_write, cache_folder
from refengine.weights.hub import find_gguf

HEX = "0123456789abcdef" * 4
CONVERTED = f"models/m-f16-{HEX[:12]}-{HEX[:12]}.gguf"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    CompiledFiles(put)  # which settles where the kernels are, so that they stay out of this one
    monkeypatch.setenv("REFENGINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert cache_folder() == tmp_path / "cache"
    return tmp_path / "cache"


@pytest.fixture
def listed(cli):
    def call(key="kept"):
        code, out, err = cli("models", "--json")
        assert code == 0, err
        return json.loads(out)[key]

    return call


def put(path, n_bytes=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * n_bytes)
    return path


def download(folder):
    repository = folder / "models--owner--name"
    blob = put(repository / "blobs" / HEX, 5000)
    (snapshot := repository / "snapshots" / HEX[:40]).mkdir(parents=True)
    (snapshot / "m.gguf").symlink_to(f"../../blobs/{HEX}")
    return blob


def test_a_missing_folder_is_empty(cli, cache):
    assert cli("models") == (0, f"0 B in {cache}\n", "")
    assert cli("models", "--remove", "--all") == (0, "freed 0 B\n", "")
    cache.touch()
    assert cli("models")[0] == 0


def test_a_converted_model_is_listed_and_removed(cli, listed, cache, hf_folder):
    paths = [find_gguf(hf_folder, type) for type in ("f16", "f32")]
    rows, source = listed(), str(hf_folder)
    assert [(row["name"], row["type"], row["source"]) for row in rows] == [
        ("my_modèl", type, source) for type in ("f16", "f32")
    ]
    assert rows[0]["bytes"] == paths[0].stat().st_size + len(source.encode())
    assert listed("bytes") == rows[0]["bytes"] + rows[1]["bytes"]
    assert source in cli("models")[1]

    out = cli("models", "--remove", "my_modèl:F16", "--json")[1]
    assert json.loads(out)["bytes"] == rows[0]["bytes"]
    assert [path.exists() for path in paths] == [False, True]
    assert cli("models", "--remove", hf_folder)[1].startswith("removed my_modèl:f32 (")
    assert not listed() and not list(cache.glob("*/*")) and (hf_folder / "config.json").exists()


def test_loading_a_model_is_a_use_and_listing_it_is_not(listed, cache, hf_folder):
    path = find_gguf(hf_folder)
    for file in cache.glob("*/*"):
        os.utime(file, (10**9, 10**9))
    stamp = path.stat().st_ctime_ns
    assert listed()[0]["last_used"][:4] == listed()[0]["last_used"][:4] == "2001"
    find_gguf(hf_folder)
    assert listed()[0]["last_used"] > "2020" and path.stat().st_ctime_ns == stamp


def test_every_kind_of_file_is_known(cli, listed, cache):
    kernel = CompiledFiles(put)._path("key")
    put(cache / "kernels" / kernel.parent.name / kernel.name)
    put(cache / CONVERTED, 0)  # damaged, and with no note of its source
    put(cache / "digests" / HEX[:32])
    put(cache / "packed" / HEX[:24] / HEX[:24] / HEX[:24])
    put(cache / "models/.m.gguf.0123abcd.partial")
    download(cache / "downloads")
    assert {row["name"]: row["source"] for row in listed()}.items() >= {
        ("m", None),
        ("downloads", "owner/name"),
    }
    names = ["m", "digests", "downloads", "kernels", "packed", "unfinished"]
    assert [row["name"] for row in listed()] == names
    assert cli("models", "--remove", "--all")[::2] == (0, "") and not list(cache.glob("*/*"))

    kinds = {(size, type) for size in SHAPES for type in (*TYPES, *I_QUANTS, *OTHER_TYPES, "f16")}
    for size, type in kinds:
        put(cache / f"models/bench-{size}-{type}.gguf")
    assert {(row["name"].removeprefix("bench-"), row["type"]) for row in listed()} == kinds


def test_foreign_files_and_what_links_lead_to_are_left(cli, listed, cache, tmp_path):
    names = "models/mine-q4_0.gguf", "notes.txt", "kernels/x/y.bin", "downloads/paper.pdf"
    files = [put(cache / name) for name in names]
    files += [put(tmp_path / "outside" / HEX[:32]), put(tmp_path / "far" / HEX[:24] / HEX[:24])]
    (cache / "digests").symlink_to(tmp_path / "outside")
    (cache / "packed").mkdir()
    (cache / "packed" / HEX[:24]).symlink_to(tmp_path / "far")
    (cache / CONVERTED).symlink_to(files[-1])
    (cache / "sources").mkdir()
    os.mkfifo(cache / "sources" / f"m-f16-{HEX[:12]}")
    assert not listed()
    blob = download(cache / "downloads")
    blob.unlink()
    blob.symlink_to(files[-1])
    assert cli("models", "--remove", "--all")[0] == 0
    assert all(file.exists() for file in files) and not listed()


def test_hugging_faces_cache_is_listed_and_left(cli, listed, cache, tmp_path, monkeypatch):
    blob = download(tmp_path / "hub")
    assert [(row["name"], row["bytes"]) for row in listed("shared")] == [("owner/name", 5000)]
    assert listed("bytes") == 0 and "5.0 kB" in cli("models")[1]
    put(cache / CONVERTED)
    put(cache / "sources" / f"m-f16-{HEX[:12]}").write_text("owner/name")
    for expected in 0, 2:  # with a conversion to remove, and then without
        code, _, err = cli("models", "--remove", "owner/name")
        assert code == expected and "hf cache rm model/owner/name" in err

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache / "downloads"))
    other = download(cache / "downloads")
    assert cli("models", "--remove", "--all")[0] == 0 and blob.exists() and other.exists()


def test_a_conversion_and_a_download_that_are_running_go_on(cli, listed, cache):
    blob, lock = download(cache / "downloads"), put(cache / "downloads/.locks/models--a--b/c.lock")
    with atomic_write(put(cache / CONVERTED)) as partial, lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        code, out, err = cli("models", "--remove", "--all")
        assert (code, out) == (0, "removed m:f16 (1 B)\nfreed 1 B\n")
        assert err.count("another process is writing") == 2
        partial.write_bytes(b"whole")
    assert (cache / CONVERTED).read_bytes() == b"whole" and blob.exists()


def test_a_read_only_folder(cli, cache, monkeypatch):
    def refuse(path, **_):
        raise OSError(30, "Read-only file system", str(path))

    path = put(cache / CONVERTED)
    monkeypatch.setattr(Path, "unlink", refuse)  # modes would not stop root
    error = f"error: cannot remove {path}: Read-only file system\n"
    assert cli("models", "--remove", "m") == (2, "freed 0 B\n", error)


@pytest.mark.parametrize(
    "arguments", ["m", "--all", "--remove", "--remove m --all", "--remove m x", "--remove m:q8_0"]
)
def test_a_mistake_removes_nothing(cli, cache, arguments):
    path = put(cache / CONVERTED)
    code, out, err = cli("models", *arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1) and path.exists()
