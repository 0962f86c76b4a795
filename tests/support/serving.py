"""Running `refengine serve` as a process of its own."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2 as httpx
import openai


class Served:
    def __init__(self, *arguments, key="none"):
        command = [sys.executable, "-P", "-m", "refengine", "serve", "--port", "0"]
        self._log = tempfile.NamedTemporaryFile("w")
        self.process = subprocess.Popen([*command, *map(str, arguments)], stderr=self._log)
        while "listening on" not in self.log() or not self.log().endswith("\n"):
            assert self.process.poll() is None, self.log()
            time.sleep(0.02)
        self.url = self.log().split()[-1]
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http
        )

    def log(self):
        return Path(self._log.name).read_text()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(
            float(line.split()[1]) for line in lines if line.startswith(f"llamacpp:{name} ")
        )

    def wait_for(self, name, value):
        deadline = time.monotonic() + 60
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} did not become {value}"
            time.sleep(0.01)

    def resident_bytes(self):
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * 4096

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.process.send_signal(signal.SIGTERM)
        try:
            code = self.process.wait(60)
        finally:
            self.process.kill()
            self.http.close()
        assert kind or (code == 0 and "Traceback" not in self.log()), self.log()
