"""Where a build keeps its library and its headers."""

import re
import sys
from dataclasses import dataclass
from pathlib import Path

from refengine.errors import InvalidArgument

SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
HEADERS = "llama.h", "ggml.h"


@dataclass(frozen=True)
class Build:
    folder: Path  # holds libllama and libggml
    includes: tuple[Path, ...]

    def command(self) -> list[str]:
        paths = map(str, (self.folder, *self.includes))
        return [sys.executable, "-P", "-m", "refengine.oracle.engines.library", *paths]


def find_build(root: Path, includes: tuple[Path, ...] = ()) -> Build:
    """`root` is a build tree, an install prefix, the llama_cpp package, or the library's folder."""
    root = root.resolve().parent if root.is_file() else root.resolve()
    places = [root / part for part in ("", "bin", "lib", "lib64", "src", "build/bin")]
    folder = next((place for place in places if (place / f"libllama{SUFFIX}").is_file()), None)
    if folder is None:
        raise InvalidArgument(
            f"{root}: there is no libllama{SUFFIX} here, or in bin, lib or build/bin; "
            "a build needs -DBUILD_SHARED_LIBS=ON"
        )
    candidates = [
        (base.resolve() / part)
        for base in includes or _homes(root, folder)
        for part in ("", "include", "ggml/include")
    ]
    found = []
    for header in HEADERS:
        if not (holders := [place for place in candidates if (place / header).is_file()]):
            raise InvalidArgument(
                f"{root}: cannot find its {header}; name the folder with --include"
            )
        found.append(holders[0])
    return Build(folder, tuple(dict.fromkeys(found)))


def _homes(root: Path, folder: Path) -> list[Path]:
    """Only places that belong to this build: another version's headers would be a guess."""
    for cache in (place / "CMakeCache.txt" for place in (folder, folder.parent)):
        text = cache.read_text(errors="replace") if cache.is_file() else ""
        if source := re.search(r"^llama\.cpp_SOURCE_DIR:\w+=(.+)$", text, re.MULTILINE):
            return [Path(source[1])]
    is_package = (folder.parent / "llama_cpp.py").is_file()  # its headers are installed beside it
    return [root, folder.parent.parent if is_package else folder.parent]
