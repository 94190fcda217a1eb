import dataclasses
import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import data
from support import UserError
from support.datasets.download import download


class Handler(BaseHTTPRequestHandler):
    """Sends `server.content`, but hangs up after as many bytes as the next of `server.allowances`."""

    def do_GET(self):
        server = self.server
        first = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.resumes
        server.starts.append(first)
        self.send_response(416 if first >= len(server.content) else 206 if first else 200)
        self.send_header("Content-Range", f"bytes */{len(server.content)}")
        self.send_header("Content-Length", str(len(server.content[first:])))
        self.send_header("Content-Type", server.kind)
        self.end_headers()
        self.wfile.write(server.content[first:][: server.allowances.pop(0) if server.allowances else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("support.datasets.download.time.sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.allowances, server.starts, server.resumes = os.urandom(5000), [], [], True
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
    server.allowances = [1000, 0, 0, 0]
    with pytest.raises(UserError, match="to resume, or fetch it by hand"):
        download(server.url, tmp_path / "file", "5 kB", "fetch it by hand")
    assert not (tmp_path / "file").exists()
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
