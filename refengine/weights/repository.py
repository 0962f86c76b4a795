"""A repository on Hugging Face, as the hub has it or as it was downloaded before."""

import errno
import glob
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from refengine.errors import ModelError
from refengine.system.files import cache_folder
from refengine.system.kept_files import folder_of_this_run, warn_not_kept

# How many seconds the hub has to answer if the model is already here, and the least if it is not.
SHORT_WAIT, LONG_WAIT = 3.0, 60.0


@dataclass(frozen=True)
class Repository:
    commit: str
    listing: list[str]  # sorted, as the cache keeps it, so that a name means one file in both
    fetch: Callable[[list[str]], Path]  # gives the folder that holds these files, or raises
    is_all_listed: bool = True  # other programs download files without keeping the listing


def take_from(name: str, take: Callable[[Repository], Path]) -> tuple[Path, Repository]:
    """What `take` finds in the repository's newest commit, or in the cache if the hub is silent."""
    from huggingface_hub import constants

    kept, lack = None, ""
    for downloaded in _downloaded(name):
        try:
            kept = take(downloaded), downloaded
            break
        except ModelError as error:
            lack = f". Among the files that were downloaded before: {error}"
    wait = SHORT_WAIT if kept else max(LONG_WAIT, constants.HF_HUB_ETAG_TIMEOUT)
    try:
        newest = _on_the_hub(name, min(wait, threading.TIMEOUT_MAX))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        if kept:
            return kept
        raise ModelError(_not_supplied(name, error) + lack) from None
    if kept and (kept[1].commit, kept[1].listing) == (newest.commit, newest.listing):
        return kept[0], newest
    return take(newest), newest


def _downloaded(name: str) -> list[Repository]:
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    found = []
    for cache_dir in _cache_dirs():
        with suppress(OSError, ValueError):
            folder = Path(
                snapshot_download(
                    name, cache_dir=cache_dir, local_files_only=True, allow_patterns=[]
                )
            )
            try:
                listing = [file.path for file in get_cached_repo_tree(name, cache_dir=cache_dir)]
                is_all = True
            except CachedRepoTreeNotFoundError:
                files = filter(Path.is_file, folder.rglob("*"))
                listing, is_all = [file.relative_to(folder).as_posix() for file in files], False
            found.append(
                Repository(folder.name, sorted(listing), partial(_holding, folder), is_all)
            )
    return found


def _on_the_hub(name: str, wait: float) -> Repository:
    """The client's timeout is for each address and each read, so a thread bounds the whole."""
    from huggingface_hub import HfApi

    answer: Future[Any] = Future()

    def ask() -> None:
        try:
            answer.set_result(HfApi().model_info(name, timeout=wait))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        info = answer.result(wait)
    except TimeoutError:
        raise TimeoutError(f"it did not answer within {wait:g} s") from None
    listing = sorted(file.rfilename for file in info.siblings)
    return Repository(info.sha, listing, partial(_download, name))


def _download(name: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Bar(tqdm):  # only on a terminal, and gone when it is done
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": None, "leave": False})

    patterns = [glob.escape(file) for file in files]
    fetch = partial(snapshot_download, name, allow_patterns=patterns, tqdm_class=Bar)
    try:
        folder = _fetch_somewhere(fetch)
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        raise ModelError(_not_supplied(name, error)) from None
    return _holding(folder, files)


def _fetch_somewhere(fetch: Callable[..., str]) -> Path:
    """Into the first cache that can be written, or else a temporary folder."""
    for cache_dir in _cache_dirs():
        try:
            return Path(fetch(cache_dir=cache_dir))
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
                raise
            refusal = error
    warn_not_kept(refusal)
    return Path(fetch(cache_dir=folder_of_this_run() / "downloads"))


def _cache_dirs() -> tuple[None, Path]:
    """Hugging Face's own, and ours."""
    return None, cache_folder() / "downloads"


def _holding(folder: Path, files: list[str]) -> Path:
    for file in files:
        if not (folder / file).exists():
            raise ModelError(f"{folder}: {file} is missing")
    return folder


def _not_supplied(name: str, error: Exception) -> str:
    reason = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return f"{name}: no such file or folder, and Hugging Face did not supply it: {reason}"
