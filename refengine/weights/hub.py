"""Finding the model that a user names: a GGUF file, a Hugging Face folder or a Hugging Face id."""

import errno
import fnmatch
import glob
import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from refengine.errors import ModelError
from refengine.kernels.formats import format_named
from refengine.system.files import cache_folder
from refengine.system.keeping import folder_of_this_run, kept_file, warn_not_kept

from .choosing import files_named, files_tagged

Source = str | os.PathLike[str]

_CONVERTER_VERSION = 3  # raise it when conversion changes, so that kept results are made again
_WEIGHTS = "model*.safetensors"
_DESCRIPTIONS = [
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "added_tokens.json"),
    *("special_tokens_map.json", "modules.json", "[0-9]*_*/config.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json"),
]
_HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(\w[\w ./+-]*\.gguf)|:(\w[\w.+-]*))", re.ASCII)


def find_gguf(source: Source, quantize: str | None = None) -> Path:
    """The GGUF file for `source`, converted and kept if `source` is not one itself."""
    if source == "":
        raise ModelError("the model's path is empty")
    if isinstance(source, str) and (named := _HUB_GGUF.fullmatch(source)):
        if not os.path.lexists(source) and not _is_folder(source.partition("/")[0]):
            return _download_gguf(source, *named.groups())
    if not _is_folder(source) and not _is_hub_id(source):
        if quantize is not None and os.path.isfile(source):  # noqa: PTH113 - it never raises
            raise ModelError(f"{source}: quantizing applies to Hugging Face models, not to a file")
        return Path(source)
    if isinstance(source, str) and _is_hub_id(source) and quantize is None:
        listing = _listing(source, source)
        if not fnmatch.filter(listing, _WEIGHTS) and (files := files_tagged(listing, None)):
            return _download_files(source, source, files)

    type = format_named(quantize or "f16").name
    folder = find_folder(source)
    name = re.sub(r"[^\w.-]", "_", Path(source).resolve().name)[:60]

    def convert(target: Path) -> None:
        from .convert import write_converted  # its libraries are slow to import

        write_converted(folder, target, type)

    try:
        return kept_file(f"models/{name}-{_fingerprint(folder)}-{type}.gguf", convert)
    except OSError as error:
        raise ModelError(f"cannot convert {source}: {error}") from None


def find_folder(source: Source) -> Path:
    if _is_folder(source):
        return Path(source)
    if not _is_hub_id(source):
        raise ModelError(f"{source}: not a folder, nor a Hugging Face id such as owner/name")
    folder = _download(str(source), str(source), _DESCRIPTIONS)
    if (folder / "config.json").exists():
        if not any(folder.glob(_WEIGHTS)):
            from .convert import describe

            describe(folder)  # so that what we cannot convert is refused before gigabytes arrive
        folder = _download(str(source), str(source), [*_DESCRIPTIONS, _WEIGHTS])
    if not any(folder.glob(_WEIGHTS)):
        raise ModelError(
            f"{source} has no safetensors. If it has GGUF files, name one: {source}:Q4_K_M, or "
            f"{source}/FILE.gguf"
        )
    return folder


def _download_gguf(source: str, repository: str, name: str | None, tag: str | None) -> Path:
    listing = _listing(source, repository)
    if files := files_named(listing, name) if name else files_tagged(listing, tag):
        return _download_files(source, repository, files)
    others = sorted({files_named(listing, path)[0] for path in fnmatch.filter(listing, "*.gguf")})
    raise ModelError(
        f"{source}: {repository} has no such GGUF file (it has: {', '.join(others) or 'none'})"
    )


def _listing(source: str, repository: str) -> list[str]:
    """A repository's files or, if the hub cannot be reached, those of them that were downloaded."""
    from huggingface_hub import list_repo_files, snapshot_download

    try:
        return list_repo_files(repository)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        failure = _not_supplied(source, error)
    for cache_dir in None, cache_folder() / "downloads":
        with suppress(OSError, ValueError):
            folder = snapshot_download(
                repository, cache_dir=cache_dir, local_files_only=True, allow_patterns=[]
            )
            return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*"))
    raise failure


def _download_files(source: str, repository: str, files: list[str]) -> Path:
    return _download(source, repository, [glob.escape(name) for name in files]) / files[0]


def _download(source: str, repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Bar(tqdm):  # only on a terminal, and gone when it is done
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": None, "leave": False})

    fetch = partial(snapshot_download, repository, allow_patterns=patterns, tqdm_class=Bar)
    try:
        return _fetch_somewhere(fetch)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        raise _not_supplied(source, error) from None


def _not_supplied(source: str, error: Exception) -> ModelError:
    reason = (str(error).strip() or repr(error)).splitlines()[0]
    return ModelError(
        f"{source}: no such file or folder, and Hugging Face did not supply it: {reason}"
    )


def _fetch_somewhere(fetch: Callable[..., str]) -> Path:
    """Into Hugging Face's own cache or, if that cannot be written, ours, or a temporary folder."""
    for cache_dir in None, cache_folder() / "downloads":
        try:
            return Path(fetch(cache_dir=cache_dir))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise
            refusal = error
    warn_not_kept(refusal)
    return Path(fetch(cache_dir=folder_of_this_run() / "downloads"))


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
    """Changes whenever a file that conversion reads does."""
    files = sorted(file for pattern in (*_DESCRIPTIONS, _WEIGHTS) for file in folder.glob(pattern))
    facts = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    return hashlib.sha256(repr((_CONVERTER_VERSION, facts)).encode()).hexdigest()[:12]
