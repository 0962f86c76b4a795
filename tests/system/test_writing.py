import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from refengine.system.files import atomic_write
from refengine.system.partial_files import temporary_folder

WRITER = """
import sys
from pathlib import Path
from refengine.system.partial_files import atomic_write, temporary_folder

with temporary_folder(), atomic_write(Path(sys.argv[1])) as partial:
    partial.write_text("theirs")
    print(flush=True, file=sys.stderr)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", None)
    return folder


def write(path, text="new"):
    with atomic_write(path) as partial:
        partial.write_text(text)


def halfway_writer(path, **streams):
    command, pipe = [sys.executable, "-Pc", WRITER, path], subprocess.PIPE
    writer = subprocess.Popen(command, stdin=pipe, stderr=pipe, **streams)
    assert writer.stderr.readline() == b"\n"
    return writer


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(tmp_path, exists):
    if exists:
        (tmp_path / "file").write_text("old")
    (tmp_path / "link").symlink_to("file")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "file").read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
def test_a_file_keeps_its_mode_and_is_never_more_open(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    with atomic_write(path) as partial:
        partial.write_text("new")
        assert not stat.S_IMODE(partial.stat().st_mode) & ~mode
    assert stat.S_IMODE(path.stat().st_mode) == mode


def test_a_new_file_gets_the_usual_mode_and_may_have_the_longest_name(tmp_path):
    (tmp_path / "usual").touch()
    write(path := tmp_path / ("n" * 255))
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_fifo_is_written_to(tmp_path, temporary):
    os.mkfifo(path := tmp_path / "fifo")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(path)
        assert reader.read() == "new"
    assert path.is_fifo() and not list(temporary.iterdir())


def test_stdout_is_written_to_where_it_stands(tmp_path):
    (log := tmp_path / "log").write_text("earlier, ")
    (link := tmp_path / "stdout").symlink_to("/dev/stdout")  # so a fault replaces only our own link
    with log.open("a") as appending:
        halfway_writer(link, stdout=appending).communicate()
    assert log.read_text() == "earlier, theirs"
    assert halfway_writer(link, stdout=subprocess.PIPE).communicate()[0] == b"theirs"


def test_an_empty_path_is_an_os_error():
    with pytest.raises(IsADirectoryError):
        write(Path())


def test_only_a_dead_writers_files_are_cleared(tmp_path, temporary):
    (tmp_path / "notes.partial").touch()
    live, dead = halfway_writer(tmp_path / "live"), halfway_writer(tmp_path / "dead")
    dead.kill()
    dead.communicate()
    assert len(list(tmp_path.iterdir())) == 3 and len(list(temporary.iterdir())) == 2

    with temporary_folder():
        write(tmp_path / "ours")
    assert len(list(temporary.iterdir())) == 1
    live.communicate()
    assert sorted(os.listdir(tmp_path)) == ["live", "notes.partial", "ours"]  # noqa: PTH208
    assert (tmp_path / "live").read_text() == "theirs" and not list(temporary.iterdir())
