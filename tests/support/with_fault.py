"""Run the command with one piece of source changed: with_fault.py FILE RIGHT WRONG ARGUMENTS...

If the first of the arguments is a Python file, that is run in place of the command.
"""

import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

_, file, right, wrong, *arguments = sys.argv
get_code = SourceFileLoader.get_code


def get_faulty_code(loader, name):
    if not loader.path.endswith(f"/refengine/{file}"):
        return get_code(loader, name)
    source = Path(loader.path).read_text()
    assert right in source, f"{file} no longer says {right!r}"
    return compile(source.replace(right, wrong, 1), loader.path, "exec")


SourceFileLoader.get_code = get_faulty_code
if arguments[0].endswith(".py"):
    sys.argv = arguments
    runpy.run_path(arguments[0])
else:
    sys.exit(__import__("refengine.cli").cli.main(arguments))
