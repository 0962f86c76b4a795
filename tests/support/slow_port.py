"""A wrapper that slows down an adapter: slow_port.py SECONDS PID_FILE COMMAND...

It lists its own process and the adapter's in the file, each time that it is started.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

_, seconds, pid_file, *command = sys.argv
adapter = subprocess.Popen(command, stdin=subprocess.PIPE, text=True)
with Path(pid_file).open("a") as file:
    print(os.getpid(), adapter.pid, file=file)
for line in sys.stdin:
    time.sleep(float(seconds))
    print(line, end="", file=adapter.stdin, flush=True)
