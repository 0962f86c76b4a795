"""Serve the protocol for a build of llama.cpp. The arguments are FOLDER INCLUDE..."""

import os
import sys
from pathlib import Path

from .binding import Binding
from .finding import Build

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # whatever the library prints is not a reply
os.environ["GGML_NO_BACKTRACE"] = "1"
os.environ["LLAMA_KV_ROWS_DISABLE"] = "1"  # or flash attention's mask has no column for each cell
folder, *includes = map(Path, sys.argv[1:])
binding = Binding(Build(folder, tuple(includes)))

from .engine import serve  # noqa: E402 - after the library, which may bring a newer C++ runtime

serve(binding, sys.stdin, replies)
