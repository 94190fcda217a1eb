import dataclasses
import hashlib
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import data
from support import UserError
from support.datasets.download import download


class Handler(BaseHTTPRequestHandler):
    """Sends `server.content`, but hangs up after as many bytes as the next of `server.allowances`."""

    def do_GET(self):
        server, length = self.server, len(self.server.content)
        first = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.resumes
        server.starts.append(first)
        status, wait = server.refusals.pop(0) if server.refusals else (0, "")
        body = server.content[first:][: server.longest]
        self.send_response(status or (416 if first >= length > 0 else 206 if len(body) < length else 200))
        self.send_header("Content-Range", f"bytes {f'{first}-{first + len(body) - 1}' if body else '*'}/{length}")
        if server.says_length:
            self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", server.kind)
        self.send_header("Retry-After", wait)
        self.end_headers()
        self.wfile.write(body[: server.allowances.pop(0) if server.allowances else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.allowances, server.starts, server.resumes = os.urandom(5000), [], [], True
        server.refusals, server.longest, server.says_length, server.pauses = [], None, True, []
        monkeypatch.setattr("support.datasets.download.time.sleep", server.pauses.append)
        server.url, server.kind = f"http://127.0.0.1:{server.server_port}/file", "application/octet-stream"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("resumes, starts", [(True, [0, 1000, 3000]), (False, [0, 0, 0])])
def test_dropped_connections_are_picked_up(server, tmp_path, capsys, resumes, starts):
    server.allowances, server.resumes = [1000, 2000], resumes
    for _ in range(2):
        assert (
            download(server.url, tmp_path / "file", "5 kB", "", hashlib.sha256(server.content).hexdigest()).read_bytes()
            == server.content
        )
    assert server.starts == starts and "5 kB" in capsys.readouterr().err


def test_a_failed_download_leaves_no_final_file_and_resumes_later(server, tmp_path):
    server.allowances = [1000, *[0] * 10]
    with pytest.raises(UserError, match="to resume, or fetch it by hand"):
        download(server.url, tmp_path / "file", "5 kB", "fetch it by hand")
    assert not (tmp_path / "file").exists() and sum(server.pauses) > 300
    assert (
        download(server.url, tmp_path / "file", "5 kB", "").read_bytes() == server.content and server.starts[-1] == 1000
    )


def test_a_download_killed_after_its_last_byte(server, tmp_path):
    (tmp_path / "file.part").write_bytes(server.content)
    assert download(server.url, tmp_path / "file", "5 kB", "").read_bytes() == server.content and server.starts == [
        5000
    ]


@pytest.mark.parametrize("kind, cause", [("text/html", "a web page"), ("application/zip", "SHA-256")])
def test_other_content_is_not_kept(server, tmp_path, kind, cause):
    server.kind = kind
    with pytest.raises(UserError, match=cause):
        download(server.url, tmp_path / "file", "5 kB", "", "0" * 64)
    assert not (tmp_path / "file").exists()


def test_the_official_source_downloads_once(server, records, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(
        data.DATASETS, "tetrominoes", dataclasses.replace(data.DATASETS["tetrominoes"], urls={server.url: "9 kB"})
    )
    server.content = records.read_bytes()
    fetched = data.load("tetrominoes", "all", source="official")
    (tmp_path / "object-centric/downloads/tetrominoes/file").unlink()
    assert (
        data.load("tetrominoes", "all", source="official").fingerprint
        == fetched.fingerprint
        == data.load("tetrominoes", "all", records).fingerprint
    )
    assert server.starts == [0]


@pytest.mark.parametrize(
    "fault, cause",
    [
        (dict(says_length=False, resumes=False, allowances=[1000] * 9), "does not say how long"),
        (dict(content=b""), "empty"),
        (dict(content=b"\n<!DOCTYPE html><p>Sign in", kind="text/plain"), "a web page"),
        (dict(refusals=[(404, "")]), "404"),
        (dict(refusals=[(429, "86400")]), "429"),
    ],
)
def test_what_cannot_be_the_file_fails_at_once_and_is_not_reused(server, tmp_path, fault, cause):
    sound = {name: getattr(server, name) for name in fault}
    vars(server).update(fault)
    with pytest.raises(UserError, match=cause):
        download(server.url, tmp_path / "file", "5 kB", "")
    assert not (tmp_path / "file").exists() and server.pauses == []
    vars(server).update(sound)
    assert download(server.url, tmp_path / "file", "5 kB", "").read_bytes() == server.content


@pytest.mark.parametrize(
    "fault", [dict(longest=1500), dict(says_length=False, allowances=[1000]), dict(says_length=False)]
)
def test_a_reply_that_may_be_short_is_followed_to_the_end(server, tmp_path, fault):
    vars(server).update(fault)
    assert download(server.url, tmp_path / "file", "5 kB", "").read_bytes() == server.content


def test_a_busy_server_is_waited_for_and_no_network_is_not(server, tmp_path):
    server.refusals = [(503, ""), (429, "90"), (502, "")]
    assert download(server.url, tmp_path / "file", "5 kB", "").read_bytes() == server.content
    with socket.socket() as deaf, pytest.raises(UserError, match="refused"):
        deaf.bind(("127.0.0.1", 0))
        download(f"http://127.0.0.1:{deaf.getsockname()[1]}/file", tmp_path / "other", "5 kB", "")
    assert server.pauses == [1, 90, 4]


def test_a_mirror_of_the_hub_is_used(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    assert download("https://huggingface.co/a/b", tmp_path / "file", "5 kB", "").read_bytes() == server.content
