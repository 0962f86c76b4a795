"""A stand-in for Hugging Face's hub, which the real client talks to on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """It has one repository, owner/name. delay: the seconds before an answer, or None for never."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.downloads, self.delay = {}, [], 0
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if hub.closing.wait(hub.delay):
            return
        commit = _digest(repr(hub.files).encode())
        if path.startswith("/api/models/owner/name/tree/"):
            answer = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in hub.files.items()
            ]
            body = json.dumps(answer).encode()
        elif path.startswith("/api/models/owner/name"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "owner/name", "sha": commit, "siblings": siblings}).encode()
        elif (name := path.removeprefix(f"/owner/name/resolve/{commit}/")) in hub.files:
            body = hub.files[name]
            hub.downloads += [name] if self.command == "GET" else []
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", _digest(body))
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
