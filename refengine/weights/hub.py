"""Finding the model that a user names: a GGUF file, a Hugging Face folder or a Hugging Face id."""

import fnmatch
import hashlib
import os
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from refengine import kernels
from refengine.errors import ModelError
from refengine.kernels.formats import format_named
from refengine.system.kept_files import kept_file, note_use
from refengine.system.versions import version_of

from .hf_files import DESCRIPTIONS, has_weights, weight_names
from .repository import Repository, take_from
from .tags import USUAL_TAGS, files_named, files_tagged

Source = str | os.PathLike[str]

_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w ./+-]*\.gguf)|:(\w[\w.+-]*))", re.ASCII)


def find_gguf(source: Source, quantize: str | None = None) -> Path:
    """The GGUF file for `source`, converted and kept if `source` is not one itself."""
    if source == "":
        raise ModelError("the model's path is empty")
    if isinstance(source, str) and (named := _HUB_GGUF.fullmatch(source)):
        if not os.path.lexists(source) and not _is_folder(source.partition("/")[0]):
            repository, file, tag = named.groups()
            take = partial(_gguf_in, source=source, file=file, tag=tag)
            return take_from(repository, take)[0] if file else _chosen_from(repository, take)
    if not _is_folder(source) and not _is_hub_id(source):
        if quantize is not None and os.path.isfile(source):  # noqa: PTH113 - it never raises
            raise ModelError(f"{source}: quantizing applies to Hugging Face models, not to a file")
        return Path(source)

    type = format_named(quantize or "f16").name
    if _is_hub_id(source) and quantize is None:
        found = _chosen_from(str(source), partial(_model_in, source=str(source)))
    else:
        found = find_folder(source)
    if not found.is_dir():
        return found
    whence = str(source) if _is_hub_id(source) else str(found.resolve())
    name = re.sub(r"[^\w.-]", "_", Path(whence).name)[:60] + f"-{type}-{_digest(whence)}"

    def convert(target: Path) -> None:
        from .convert import write_converted  # its libraries are slow to import

        write_converted(found, target, type)
        for outdated in set(target.parent.glob(f"{name}-*.gguf")) - {target}:
            outdated.unlink(missing_ok=True)  # a process that has it mapped goes on unharmed

    try:
        path = kept_file(f"models/{name}-{_fingerprint(found)}.gguf", convert)
    except OSError as error:
        raise ModelError(f"cannot convert {source}: {error}") from None
    note_use(name, whence)
    return path


def find_folder(source: Source) -> Path:
    if _is_folder(source):
        return Path(source)
    if not _is_hub_id(source):
        raise ModelError(f"{source}: not a folder, nor a Hugging Face id such as owner/name")
    return _chosen_from(str(source), partial(_checkpoint_in, source=str(source)))


def _chosen_from(name: str, take: Callable[[Repository], Path]) -> Path:
    found, repository = take_from(name, take)
    if not repository.is_all_listed:
        warnings.warn(
            f"Hugging Face did not say which files {name} has, so {found} is taken as another "
            "program downloaded it",
            stacklevel=2,
        )
    return found


def _model_in(repository: Repository, source: str) -> Path:
    # Among some of the files, only the tag that is preferred to all others is sure to be meant.
    tag = None if repository.is_all_listed else USUAL_TAGS[0]
    if not has_weights(repository.listing) and (files := files_tagged(repository.listing, tag)):
        return repository.fetch(files) / files[0]
    return _checkpoint_in(repository, source)


def _gguf_in(repository: Repository, source: str, file: str | None, tag: str | None) -> Path:
    listing = repository.listing
    if files := files_named(listing, file) if file else files_tagged(listing, tag):
        return repository.fetch(files) / files[0]
    others = sorted({files_named(listing, path)[0] for path in fnmatch.filter(listing, "*.gguf")})
    raise ModelError(f"{source}: no such GGUF file (there are: {', '.join(others) or 'none'})")


def _checkpoint_in(repository: Repository, source: str) -> Path:
    listing = repository.listing
    if "config.json" not in listing or not has_weights(listing):
        raise ModelError(
            f"{source} has no safetensors of a whole model, with a config.json. If it has GGUF "
            f"files, name one: {source}:Q4_K_M, or {source}/FILE.gguf"
        )
    descriptions = [name for pattern in DESCRIPTIONS for name in fnmatch.filter(listing, pattern)]
    folder = repository.fetch(descriptions)
    weights = weight_names(folder, listing)
    if not all((folder / name).exists() for name in weights):
        from .convert import describe

        describe(folder)  # so that what we cannot convert is refused before gigabytes arrive
    return repository.fetch(descriptions + weights)


def _is_folder(source: Source) -> bool:
    return os.path.isdir(source)  # noqa: PTH112 - it never raises, and "" is not "."


def _is_hub_id(source: Source) -> bool:
    return (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
        and not source.lower().endswith(".gguf")
        and not os.path.lexists(source)
    )


def _fingerprint(folder: Path) -> str:
    """Changes whenever a file that conversion reads does, or the code that converts them."""
    patterns = *DESCRIPTIONS, "*/config.json"  # modules.json may name a folder of any name
    files = {file for pattern in patterns for file in folder.glob(pattern)}
    files |= {folder / name for name in weight_names(folder)}
    facts: list[object] = [version_of(Path(each).parent) for each in (__file__, kernels.__file__)]
    for file in filter(Path.exists, sorted(files)):
        # A copy can keep a file's size and the time of its writing, but not that of its change.
        stamp = file.stat()
        facts += file.relative_to(folder), file.resolve()
        facts += stamp.st_size, stamp.st_mtime_ns, stamp.st_ctime_ns
    return _digest(facts)


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
