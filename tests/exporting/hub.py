"""A stand-in for the Hugging Face Hub that serves folders on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "someone/wan"
GATED_REPOSITORY = "someone/gated"
COMMIT = "c0ffee" + "0" * 34


class StandInHub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folders = {REPOSITORY: folder}
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        self.broken = False  # Hangs up without an answer.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def listing(self, repository):
        folder = self.folders[repository]
        files = [
            {"rfilename": str(path.relative_to(folder)), "size": path.stat().st_size}
            for path in folder.rglob("*")
            if path.is_file()
        ]
        return json.dumps({"id": repository, "sha": COMMIT, "siblings": files}).encode()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.broken:
            return
        path = unquote(urlsplit(self.path).path)
        listed = path.removesuffix(f"/revision/{COMMIT}").removeprefix("/api/models/")
        repository, _, name = path[1:].partition(f"/resolve/{COMMIT}/")
        if listed in self.server.folders:
            self._answer(200, self.server.listing(listed))
        elif repository in self.server.folders:
            content = (self.server.folders[repository] / name).read_bytes()
            if span := self.headers.get("Range"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                return self._answer(206, content[first : last + 1])
            if self.command == "GET":
                self.server.downloads.append(name)
            self._answer(200, content)
        elif GATED_REPOSITORY in path:
            self._answer(403, b"{}", "GatedRepo")
        else:
            self._answer(404, b"{}", "RepoNotFound")

    do_HEAD = do_GET

    def _answer(self, status, body, error=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
