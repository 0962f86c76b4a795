"""Checking the goldens with a fault planted in the source."""

import subprocess
import sys
from pathlib import Path

_WITH_FAULT = Path(__file__).with_name("with_fault.py")


def failing_check(fault, *flags, env=None):
    """What `refengine check` prints. It must fail. A fault is (file, its text, the wrong text)."""
    command = [sys.executable, "-P", _WITH_FAULT, *fault, "check", *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout
