"""`refengine models`"""

import json
import os
from contextlib import suppress
from datetime import datetime
from typing import Any

import click

from refengine.errors import InvalidArgument
from refengine.system.cache_contents import Entry, contents_of
from refengine.system.files import cache_folder

from . import options
from .terminal import one_line, report, say, show

Row = dict[str, Any]


@click.command()
@click.argument("names", nargs=-1)
@click.option("--remove", is_flag=True, help="Remove what is named.")
@click.option("--all", "everything", is_flag=True, help="With --remove, in place of names.")
@options.as_json
def models(names: tuple[str, ...], remove: bool, everything: bool, as_json: bool) -> None:
    """List or remove the models and other files that are kept on disk.

    Each of NAMES is a name in the list, NAME:TYPE, or the id or folder that a model came from.
    """
    if remove and bool(names) == everything:
        raise click.UsageError("--remove takes either names or --all")
    if not remove and (names or everything):
        raise click.UsageError("names and --all go with --remove")
    folder = cache_folder()
    shared_folder, shared = _shared_downloads()
    entries = contents_of(folder)
    if os.path.realpath(shared_folder) == os.path.realpath(folder / "downloads"):
        entries = [each for each in entries if each.type or each.name != "downloads"]
    if remove:
        _remove(entries if everything else _named(names, entries, shared), shared, as_json)
        return

    rows = [
        _row(each.name, each.type, each.source, each.n_bytes, each.last_used) for each in entries
    ]
    total = sum(each.n_bytes for each in entries)
    if as_json:
        facts = {"folder": str(folder), "kept": rows, "bytes": total}
        facts |= {"shared_folder": shared_folder, "shared": shared}
        show(json.dumps(facts, indent=2) + "\n")
        return
    _print_table(rows)
    report(f"{_size(total)} in {folder}")
    if shared:
        report("")
        _print_table(shared)
        total = sum(row["bytes"] for row in shared)
        report(f"{_size(total)} in {shared_folder}, which other programs share")
        report("To remove one of these: hf cache rm model/NAME")


def _shared_downloads() -> tuple[str, list[Row]]:
    """Nothing there says which program wants a download, so we never remove one."""
    from huggingface_hub import CacheNotFound, constants, scan_cache_dir

    rows = []
    with suppress(CacheNotFound, OSError, ValueError):
        rows = [
            _row(each.repo_id, None, "Hugging Face", each.size_on_disk, each.last_accessed)
            for each in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if each.repo_type == "model"
        ]
    return str(constants.HF_HUB_CACHE), sorted(rows, key=lambda row: row["name"])


def _named(names: tuple[str, ...], entries: list[Entry], shared: list[Row]) -> list[Entry]:
    def is_named(entry: Entry, name: str) -> bool:
        if entry.type and name.lower().endswith(f":{entry.type}"):
            name = name.rpartition(":")[0]
        is_source = entry.type and name and entry.source in (name, os.path.realpath(name))
        return name == entry.name or bool(is_source)

    for name in names:
        if not any(is_named(entry, name) for entry in entries):
            id = name.partition(":")[0]
            if any(row["name"] == id for row in shared):
                raise InvalidArgument(f"nothing named {name!r} is kept, and {_left_alone(id)}")
            raise InvalidArgument(f"nothing named {name!r} is kept: see `refengine models`")
    return [entry for entry in entries if any(is_named(entry, name) for name in names)]


def _remove(entries: list[Entry], shared: list[Row], as_json: bool) -> None:
    rows, failure = [], None
    for entry in entries:
        label = entry.name + (f":{entry.type}" if entry.type else "")
        try:
            entry.remove()
        except OSError as error:
            failure = OSError(f"cannot remove {error.filename}: {error.strerror}")
        gone = [size for file, size in entry.files.items() if not os.path.lexists(file)]
        if gone:
            rows.append(_row(entry.name, entry.type, entry.source, sum(gone), entry.last_used))
            if not as_json:
                report(f"removed {label} ({_size(sum(gone))})")
        if len(gone) < len(entry.files) and not failure:
            say(f"{label}: files that another process is writing were left")
    total = sum(row["bytes"] for row in rows)
    if as_json:
        show(json.dumps({"removed": rows, "bytes": total}, indent=2) + "\n")
    else:
        report(f"freed {_size(total)}")
    for id in sorted({row["name"] for row in shared} & {entry.source for entry in entries}):
        say(_left_alone(id))
    if failure:
        raise failure


def _left_alone(id: str) -> str:
    return (
        f"the download of {id} is in Hugging Face's cache, which other programs share; "
        f"to remove it: hf cache rm model/{id}"
    )


def _row(name: str, type: str | None, source: str | None, n_bytes: int, used: float) -> Row:
    when = datetime.fromtimestamp(used).astimezone().isoformat(timespec="seconds")
    return {"name": name, "type": type, "source": source, "bytes": n_bytes, "last_used": when}


def _print_table(rows: list[Row]) -> None:
    lines = [["name", "type", "size", "last used", "from"]] if rows else []
    for row in rows:
        name, day = one_line(row["name"]), row["last_used"].partition("T")[0]
        lines.append(
            [name, row["type"] or "", _size(row["bytes"]), day, row["source"] or "unknown"]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        report("  ".join(map(str.ljust, line, widths)).rstrip())


def _size(n_bytes: int) -> str:
    for unit, size in ("GB", 10**9), ("MB", 10**6), ("kB", 10**3):
        if n_bytes >= size:
            return f"{n_bytes / size:.1f} {unit}"
    return f"{n_bytes} B"
