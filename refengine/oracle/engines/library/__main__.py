"""Serve the protocol for a build of llama.cpp. The arguments are LAUNCH LIBRARY INCLUDE..."""

import os
import sys
from pathlib import Path

from .binding import Binding
from .builds import Build
from .launch import Launch

replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # whatever the library prints is not a reply
os.environ["GGML_NO_BACKTRACE"] = "1"
library, *includes = map(Path, sys.argv[2:])
binding = Binding(Build(library, tuple(includes)))

from .engine import serve  # noqa: E402 - after the library, which may bring a newer C++ runtime

serve(binding, Launch.model_validate_json(sys.argv[1]), sys.stdin, replies)
