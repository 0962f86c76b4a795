"""What is downloaded for a name, from a stand-in for the hub's client."""

import json
import os
import re
from pathlib import Path

import pytest

from refengine import ModelError
from refengine.weights import repository
from refengine.weights.hub import find_gguf


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Resolve a name in a repository of these files. Gives the model's file and all downloads."""

    def resolve(name, listing):
        def fetch(files):
            resolve.downloads += files
            return tmp_path

        resolve.downloads = []
        found = repository.Repository("0" * 40, sorted(listing), fetch)
        monkeypatch.setattr(repository, "_on_the_hub", lambda *_: found)
        monkeypatch.setattr(repository, "_downloaded", lambda _: [])
        return find_gguf(name).relative_to(tmp_path).as_posix(), sorted(resolve.downloads)

    return resolve


def shards(stem, n):
    return [f"{stem}-{i:05}-of-{n:05}.gguf" for i in range(1, n + 1)]


COMPANIONS = [f"{kind}-m-Q8_0.gguf" for kind in ("mmproj", "mtp", "dflash", "eagle3", "dspark")]
COMPANIONS += ["m-imatrix-Q8_0.gguf", "m-mtp-Q8_0.gguf", "README.md"]
SPLIT = shards("Q3_K_M/m-Q3_K_M", 3)


@pytest.mark.parametrize(
    ("request_", "wanted", "others"),
    [
        (":Q8_0", ["m-Q8_0.gguf"], [*COMPANIONS, "m-Q4_K_M.gguf"]),
        (":q8_0", ["m.Q8_0.gguf"], ["m_Q8_0.gguf"]),
        (":Q8_0", ["m_q8_0.gguf"], COMPANIONS),
        (":F16", ["m-F16.gguf"], ["m-BF16.gguf"]),
        (":Q4_XS", ["m-Q4_XS.gguf"], ["m-IQ4_XS.gguf"]),
        (":UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"], ["m-Q4_K_XL.gguf"]),
        (":Q8_K_XL", ["m-UD-Q8_K_XL.gguf"], ["m-MTP-BF16.gguf"]),
        (":Q4_0", ["m[1]-Q4_0-v2.gguf"], ["m-Q4_0_4_4.gguf"]),
        (":Q3_K_M", SPLIT, shards("Q8_0/m-Q8_0", 2)),
        ("", ["m-Q4_K_M.gguf"], ["m-BF16.gguf", "m-Q8_0.gguf"]),
        ("", ["m-Q8_0.gguf"], ["m-BF16.gguf", *COMPANIONS]),
        ("", ["m-MXFP4.gguf"], COMPANIONS),
        ("/m-BF16.gguf", ["m-BF16.gguf"], ["m-Q4_K_M.gguf"]),
        (f"/{SPLIT[1]}", SPLIT, shards("Q3_K_M/m-Q3_K_M", 2)),
    ],
)
def test_only_the_models_files_are_downloaded(hub, request_, wanted, others):
    assert hub(f"owner/name{request_}", others + wanted) == (wanted[0], wanted)


def test_of_two_matches_the_first_by_name_is_taken(hub):
    assert hub("owner/name:Q8_0", ["b-Q8_0.gguf", "a.Q8_0.gguf"])[1] == ["a.Q8_0.gguf"]


@pytest.mark.parametrize("request_", [":Q8_0", "/absent.gguf"])
def test_nothing_is_downloaded_without_a_match(hub, request_):
    with pytest.raises(ModelError, match=r"no such GGUF file .*m-Q4_0\.gguf"):
        hub(f"owner/name{request_}", ["m-Q4_0.gguf", *COMPANIONS])
    assert hub.downloads == []


def test_upstreams_listings_of_real_repositories(hub):
    folder = Path(os.environ.get("LLAMA_CPP_VOCABS", ".")).resolve().parent / "tests"
    if not (folder / "test-model-resolution.cpp").exists():
        pytest.skip("set LLAMA_CPP_VOCABS to llama.cpp's models folder")
    source = (folder / "test-model-resolution.cpp").read_text()
    table = re.search(r"real_repos\[\] = (\{.*?\n\});", source, re.DOTALL)[1]
    table = re.sub(r",\s*\}", "}", re.sub(r"(?m)^\s*//.*", "", table))
    repositories = json.loads(table.replace("{", "[").replace("}", "]"))
    assert sum(len(plans) for _, _, plans, _ in repositories) > 400
    for name, files, plans, _ in repositories:
        listing = [path for each in files for path in (shards(*each) if each[1:] else each)]
        for tag, primary, n_parts, *_ in plans:
            request = f"{name}:{tag}".rstrip(":")
            if primary:
                found, downloads = hub(request, listing)
                assert (found, len(downloads)) == (primary, n_parts), request
            else:
                with pytest.raises(ModelError, match=r"no such GGUF file|no safetensors"):
                    hub(request, listing)
                assert hub.downloads == []
