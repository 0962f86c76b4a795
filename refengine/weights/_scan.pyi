from mmap import mmap
from typing import Any

def scan(
    source: mmap | bytes,
) -> tuple[dict[str, Any], dict[str, tuple[tuple[int, ...], int, int]], int]: ...
