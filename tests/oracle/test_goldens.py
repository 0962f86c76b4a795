import json
from pathlib import Path

import pytest

import refengine
from refengine.oracle import documents, goldens
from refengine.oracle.scenario import ranges

FILES = goldens.find([goldens.BUILT_IN])
SAMPLES = Path(__file__).parent / "samples"  # one of each released format version: never edit them


def problems(path, kernels="fast"):
    results = list(goldens.check(path, goldens.OurEngine(kernels)))
    assert results
    return [result for result in results if result.status != "passed"]


@pytest.mark.parametrize("kernels", ["fast", "spec"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_we_answer_as_upstream_did(path, kernels):
    assert problems(path, kernels) == []


@pytest.mark.parametrize("path", goldens.find([SAMPLES]), ids=lambda path: path.stem)
def test_files_of_every_released_version_open_whole(path, tmp_path):
    assert problems(path) == []
    documents.save(goldens.load(path), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(path.read_text())


def test_goldens_are_small_and_say_where_they_came_from():
    assert sum(path.stat().st_size for path in FILES) < 10_000_000
    assert {goldens.load(path).recorded.commit for path in FILES} == {"f5e6915c2"}


@pytest.mark.parametrize("name", refengine.quirks.QUIRKS)
def test_a_defect_is_reproduced_only_on_request(name):
    scenario = goldens.load(goldens.BUILT_IN / "defects" / f"{name}.json")
    assert scenario.quirks == [name]
    scenario.quirks = []
    assert goldens.check_scenario(name, scenario, goldens.OurEngine()).status == "failed"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version: Input should be 1"),
        ('"refengine-scenario"', '"other"', '"format" must be'),
        ('"delta"', '"detla"', r"steps\[3\].seq_add.delta: Field required"),
        ('"pos_max"', '"posmax"', r"steps\[0\].decode.expect.posmax: Extra inputs"),
        ('"seq_rm"', '"seq_remove"', r"steps\[2\]: .*seq_remove"),
        ('"p0": 2', '"p0": 2, "p0": 3', "'p0' appears twice"),
        ('"seq": 0,', '"seq": 5,', r"step 2 \(seq_rm\): sequence id 5"),
        ('"sha256"', '"seed": 1, "sha256"', "hashes to"),
        ('"sha256"', '"metadata": {"embedding_length": 999999936}, "sha256"', "is not tiny"),
        ('"version": 1,', '"version": 1', "line 4"),
    ],
)
def test_a_mistake_in_a_scenario_is_located(tmp_path, old, new, message):
    path = tmp_path / "typed.json"
    path.write_text((SAMPLES / "scenario-v1.json").read_text().replace(old, new, 1))
    with pytest.raises(refengine.Error, match=f"typed.*{message}"):
        problems(path)


def test_nan_passes_no_bound():
    scenario = goldens.load(SAMPLES / "scenario-v1.json")
    scenario.steps[0].expect.logits[0][0] = float("nan")
    assert "NMSE nan" in goldens.check_scenario("", scenario, goldens.OurEngine()).detail


def test_ranges_keep_their_order():
    assert [ranges(n) for n in ([], [4], [5, 6, 7, 0, 1, 1, 3])] == ["", "4", "5-7,0-1,1,3"]
