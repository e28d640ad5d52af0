"""A stand-in for the Hugging Face Hub on the loopback interface, for benchmarks and tests."""

from __future__ import annotations

import hashlib
import json
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
GATED_REPOSITORY = "someone/gated"

Piece = bytes | memoryview


class Content:
    """A file as a list of pieces. They may share memory, so it can be far larger than that."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.size = sum(map(len, pieces))

    def between(self, start: int, stop: int) -> Iterator[Piece]:
        position = 0
        for piece in self.pieces:
            if position >= stop:
                return
            if position + len(piece) > start:
                yield memoryview(piece)[max(0, start - position) : stop - position]
            position += len(piece)


Repository = Mapping[str, Content]


@dataclass
class Transfer:
    """Of a whole file."""

    repository: str
    name: str
    size: int
    seconds: float = 0.0


class StandInHub(ThreadingHTTPServer):
    def __init__(self, repositories: Mapping[str, Repository]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._repositories = repositories
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.transfers: list[Transfer] = []
        self.broken = False  # Hangs up without an answer.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def files(self, repository: str) -> Repository | None:
        return self._repositories.get(repository)


class _Handler(BaseHTTPRequestHandler):
    server: StandInHub
    wbufsize = 1 << 18  # Joins small pieces. Larger ones go straight to the socket.

    def do_GET(self) -> None:
        if self.server.broken:
            return
        path = unquote(urlsplit(self.path).path)
        listed = path.removesuffix(f"/revision/{COMMIT}").removeprefix("/api/models/")
        repository, _, name = path[1:].partition(f"/resolve/{COMMIT}/")
        if (files := self.server.files(listed)) is not None:
            siblings = [{"rfilename": key, "size": file.size} for key, file in files.items()]
            self._send_json(200, {"id": listed, "sha": COMMIT, "siblings": siblings})
        elif (files := self.server.files(repository)) is not None:
            if name in files:
                self._send_file(repository, name, files[name])
            else:
                self._send_json(404, {}, "EntryNotFound")
        elif GATED_REPOSITORY in path:
            self._send_json(403, {}, "GatedRepo")
        else:
            self._send_json(404, {}, "RepoNotFound")

    do_HEAD = do_GET

    def _send_file(self, repository: str, name: str, file: Content) -> None:
        if span := self.headers.get("Range"):
            first, _, last = span.removeprefix("bytes=").partition("-")
            return self._send(
                206, Content(list(file.between(int(first), int(last or file.size) + 1)))
            )
        transfer, start = Transfer(repository, name, file.size), time.perf_counter()
        if self.command == "GET":
            self.server.transfers.append(transfer)
        self._send(200, file)
        transfer.seconds = time.perf_counter() - start

    def _send_json(self, status: int, body: object, error: str | None = None) -> None:
        self._send(status, Content([json.dumps(body).encode()]), error)

    def _send(self, status: int, body: Content, error: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(body.size))
        # The client only names its copy by it, so the content need not be hashed.
        self.send_header("ETag", f'"{hashlib.sha256(self.path.encode()).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if error:
            self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.writelines(body.pieces)

    def log_message(self, format: str, *args: object) -> None:
        pass
