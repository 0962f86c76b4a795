"""A pytest plugin under which llama.cpp's own server tests run with our models, on any server.

LLAMA_SERVER_BIN_PATH names the server, and WRITER, ENCODER and RERANKER the models. A process
serves test after test, until one asks for other flags.
"""

import os
import sys

import pytest
import utils  # llama.cpp's

_start, _stop, _running = utils.ServerProcess.start, utils.ServerProcess.stop, []


def _stop_all():
    while _running:
        _, server = _running.pop()
        server._log = sys.stdout  # or it would close what was pytest's stdout in an earlier test
        _stop(server)


def start(self, *_, **__):
    kind = (
        "RERANKER" if self.server_reranking else "ENCODER" if self.server_embeddings else "WRITER"
    )
    self.model_file, self.model_hf_repo, self.model_hf_file = os.environ[kind], None, None
    self.jinja, self.n_threads, self.offline = True, 1, False
    settings = dict(vars(self))
    if not (_running and _running[0][0] == settings):
        _stop_all()
        try:
            _start(self)
        except BaseException:
            _stop(self)
            raise
        _running.append((settings, self))


utils.ServerProcess.start = start
utils.ServerProcess.stop = lambda _: None
utils.ServerPreset.load_all = staticmethod(lambda: None)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow") or "vision_server" in item.fixturenames:
            item.add_marker(pytest.mark.skip("it downloads a model or an image"))


def pytest_unconfigure():
    _stop_all()
