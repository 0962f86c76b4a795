"""A scenario that names a GGUF file in place of a recipe."""

import json
import shutil

from refengine.oracle.formats import goldens
from refengine.oracle.tiny.model import TinyModel


def exported(cli, folder):
    assert cli("check", "-k", "cache/context-shift", "--export", folder)[0] == 0
    path = folder / "cache/context-shift.json"
    return path, goldens.load(path).model.own_file()


def test_the_file_is_the_model(cli, tmp_path, monkeypatch):
    TinyModel(architecture="mamba").write(tmp_path / "mine.gguf")
    fields = {"model": {"file": "mine.gguf"}, "steps": [{"op": "can_shift"}]}
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"format": "refengine-scenario", "version": 1} | fields))
    monkeypatch.chdir("/")
    model = goldens.load(path).model
    assert model.load()[0].architecture == "mamba" and list(model.layout()) == ["recurrent"]

    (tmp_path / "mine.gguf").unlink()
    code, _, err = cli("check", path)
    assert code == 2 and "mine.gguf: No such file" in err


def test_an_export_uses_its_file_and_notices_another(cli, tmp_path):
    path, file = exported(cli, tmp_path)
    assert goldens.load(path).model.load()[0].path == file.resolve()
    TinyModel(seed=1).write(file)
    code, _, err = cli("check", path)
    assert code == 2 and "is not the model that the answers were recorded with" in err


def test_an_exported_scenario_still_opens_without_its_file(cli, tmp_path):
    path, _ = exported(cli, tmp_path)
    shutil.rmtree(tmp_path / "models")
    assert cli("check", path)[0] == 0
