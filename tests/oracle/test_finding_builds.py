"""Where the parts of a build of llama.cpp lie."""

import pytest

from refengine.errors import InvalidArgument
from refengine.oracle.engines.library.builds import find_build


@pytest.fixture
def prefix(tmp_path):
    libraries = "lib/libllama.so", "lib/libllama.so.0.1", "bin/libggml-cpu-haswell.so"
    for name in *libraries, "include/llama.h", "include/ggml.h":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_a_library_can_be_named_by_its_file(prefix):
    build = find_build(prefix / "lib/libllama.so.0.1")
    assert (build.library.name, build.includes) == ("libllama.so.0.1", (prefix / "include",))
    with pytest.raises(InvalidArgument, match="this is not libllama"):
        find_build(prefix / "include/llama.h")


def test_an_install_has_its_back_ends_among_its_tools(prefix):
    assert prefix / "bin" in find_build(prefix).backend_folders()
