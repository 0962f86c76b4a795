"""What the cache folder holds, and removing it.

REFENGINE_CACHE may name a folder that has other files too. So a file counts only if it has a name
that we give, in the place where we put it, and no link is followed on the way there.
"""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .partial_files import PARTIAL_NAME, clear_abandoned, is_locked

# Files whose groups "name", "type" and "origin" are the same make one entry.
_CONVERTED = r"(?P<name>[\w.-]*)-(?P<type>\w+)-(?P<origin>[0-9a-f]{12})"
_MODELS = (
    rf"models/{_CONVERTED}-[0-9a-f]{{12}}\.gguf",
    rf"sources/{_CONVERTED}",
    r"models/(?P<name>bench-[\w-]+)-(?P<type>(?:i?q|tq|b?f|mxfp|nvfp)\d\w*)\.gguf",
)
_OTHERS = {
    "kernels": r"kernels/[0-9a-f]{16}-\w+/[^/]+-[0-9a-f]{16}\.bin",
    "packed": r"packed(/[0-9a-f]{24}){3}",
    "digests": r"digests/[0-9a-f]{32}",
    # As Hugging Face lays them out. Repositories can share blobs, so they make one entry.
    "downloads": r"downloads/(models--[^/]+/(blobs|refs|snapshots|trees|\.no_exist)/.+"
    r"|blobs/[0-9a-f]{2}/[0-9a-f]{64}(\.refs)?)",
    "unfinished": rf".+/{PARTIAL_NAME.pattern}",
}
_FOLDERS = "models", "sources", "kernels", "packed", "digests", "downloads"
_ORIGINS = {
    "kernels": "compiled for this CPU",
    "packed": "REFENGINE_KEEP_PACKED",
    "digests": "checksums of large models",
    "unfinished": "being written, or abandoned",
}


@dataclass
class Entry:
    """A model in one type, or all the files of one other kind."""

    folder: Path
    name: str
    type: str | None = None  # None if it is no model
    source: str | None = None
    files: dict[Path, int] = field(default_factory=dict)  # with the bytes of each
    last_used: float = 0

    @property
    def n_bytes(self) -> int:
        return sum(self.files.values())

    def remove(self) -> None:
        """What is still being written stays. A process that has a file mapped goes on unharmed."""
        if self.name == "downloads" and not self.type:
            if any(map(is_locked, self.folder.glob("downloads/.locks/*/*.lock"))):
                return
        for file in self.files:
            if PARTIAL_NAME.fullmatch(file.name):
                clear_abandoned(file.parent)
            else:
                file.unlink(missing_ok=True)
            with suppress(OSError):  # it is not empty
                for parent in file.relative_to(self.folder).parents[:-2]:  # not models/ and so on
                    (self.folder / parent).rmdir()


def contents_of(folder: Path) -> list[Entry]:
    """The models come first. None is opened, so a damaged one is listed like any other."""
    entries: dict[tuple[bool, str, str, str], Entry] = {}
    for file, facts in _files_in(folder):
        place = file.relative_to(folder).as_posix()
        if stat.S_ISLNK(facts.st_mode) and not place.startswith("downloads/"):
            continue
        if found := next(filter(None, (re.fullmatch(each, place) for each in _MODELS)), None):
            name, type, origin = found["name"], found["type"], found.groupdict().get("origin", "")
            new = Entry(folder, name, type, None if origin else "refengine bench")
        elif name := next((n for n, each in _OTHERS.items() if re.fullmatch(each, place)), ""):
            new, type, origin = Entry(folder, name, source=_ORIGINS.get(name)), "", ""
        else:
            continue
        entry = entries.setdefault((not type, name, type, origin), new)
        entry.files[file] = facts.st_size
        is_source = place.startswith("sources/")  # which we are about to read
        entry.last_used = max(entry.last_used, facts.st_mtime, 0 if is_source else facts.st_atime)
        if is_source:
            with suppress(OSError), file.open("rb") as source:
                entry.source = os.fsdecode(source.read(4096)) or None
        elif place.startswith("downloads/models--"):
            id = place.split("/")[1].removeprefix("models--").replace("--", "/")
            entry.source = ", ".join(sorted({id, *(entry.source or id).split(", ")}))
    notes = folder / "sources"  # a note can outlast a model that was deleted by hand
    in_order = (entries[key] for key in sorted(entries))
    return [each for each in in_order if any(file.parent != notes for file in each.files)]


def _files_in(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for top in (folder / name for name in _FOLDERS):
        for parent, _, names in () if os.path.islink(top) else os.walk(top):  # noqa: PTH114
            for file in (Path(parent, name) for name in names):
                with suppress(OSError):  # it has gone since
                    facts = file.lstat()
                    if stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
                        yield file, facts
