"""Finding the model that a user names: a GGUF file, a Hugging Face folder or a Hugging Face id."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from refengine._files import cache_folder
from refengine.errors import ModelError
from refengine.kernels.formats import format_named

Source = str | os.PathLike[str]

_CONVERTER_VERSION = 1  # raise it when conversion changes, so that kept results are made again
_NEEDED = ["*.json", "model*.safetensors", "chat_template.jinja"]


def find_gguf(source: Source, quantize: str | None = None) -> Path:
    """The GGUF file for `source`, converted and kept if `source` is not one itself."""
    if not _is_folder(source) and not _is_hub_id(source):
        if quantize is not None and os.path.isfile(source):  # noqa: PTH113 - it never raises
            raise ModelError(f"{source}: quantizing applies to Hugging Face models, not to a file")
        return Path(source)

    type = format_named(quantize or "f16").name
    folder = find_folder(source)
    try:
        name = re.sub(r"[^\w.-]", "_", Path(source).resolve().name)[:60]
        kept = cache_folder() / "models" / f"{name}-{_fingerprint(folder)}-{type}.gguf"
        kept.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot keep a converted {source} (see REFENGINE_CACHE): {error}"
        ) from None
    if not kept.exists():
        from .convert import convert_folder  # its libraries are slow to import

        convert_folder(folder, kept, type)
    return kept


def find_folder(source: Source) -> Path:
    if _is_folder(source):
        return Path(source)
    if not _is_hub_id(source):
        raise ModelError(f"{source}: not a folder, nor a Hugging Face id such as owner/name")

    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Bar(tqdm):  # only on a terminal, and gone when it is done
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": None, "leave": False})

    try:
        return Path(snapshot_download(str(source), allow_patterns=_NEEDED, tqdm_class=Bar))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise ModelError(
            f"{source}: no such file or folder, and Hugging Face did not supply it: {reason}"
        ) from None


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
    files = sorted(file for pattern in _NEEDED for file in folder.glob(pattern))
    facts = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
    return hashlib.sha256(repr((_CONVERTER_VERSION, facts)).encode()).hexdigest()[:12]
