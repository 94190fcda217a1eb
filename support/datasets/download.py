"""Downloads that state their size, resume, and take their final name only once they are proven whole."""

import errno
import hashlib
import os
import re
import socket
import time
from email.utils import mktime_tz, parsedate_tz
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from support import UserError, note
from support.files import cache_folder

PAUSES = 1, 2, 4, 8, 15, 30, 60, 120, 120, 120  # seconds, after attempts in a row that bring no new byte
LONGEST_PAUSE = 3600  # that a server may ask for
NO_NETWORK = errno.ECONNREFUSED, errno.ENETUNREACH, errno.EHOSTUNREACH
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body|title|meta|\?xml)", re.IGNORECASE)


class Hopeless(Exception):
    """A fault of the server's that waiting will not mend."""


class Unreachable(Exception):
    """A fault of the network's or the server's, not the disk's, that may pass."""


def download(url: str, path: Path, size: str, advice: str, sha256: str | None = None) -> Path:
    """Fetch `url` unless `path` exists. `advice` tells the user what to do if that fails."""
    if mirror := os.environ.get("HF_ENDPOINT"):
        url = url.replace("https://huggingface.co/", mirror.rstrip("/") + "/")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".part")
    with FileLock(path.with_name(path.name + ".lock")):
        if path.exists():
            return path
        note(f"downloading {url} ({size}) to {path.parent}")
        partial.touch()
        try:
            persist(url, partial, sha256)
        except (Hopeless, Unreachable) as error:
            raise UserError(f"could not download {url} ({error}): run this again to resume, or {advice}") from None
        if sha256 and digest(partial) != sha256:
            partial.unlink()
            raise UserError(f"what {url} sent does not have the published SHA-256: run this again, or {advice}")
        partial.replace(path)
    return path


def persist(url: str, partial: Path, sha256: str | None) -> None:
    pauses, furthest, answered = iter(PAUSES), partial.stat().st_size, False
    while True:
        try:
            if fetch_rest(url, partial) or (sha256 and digest(partial) == sha256):
                return
            if partial.stat().st_size <= furthest:
                raise Hopeless("the server does not say how long the file is, so it may be cut off")
            pauses, furthest, answered = iter(PAUSES), partial.stat().st_size, True
        except Unreachable as error:
            cause = error.args[0]
            if not answered and (isinstance(cause, socket.gaierror) or getattr(cause, "errno", 0) in NO_NETWORK):
                raise
            if partial.stat().st_size > furthest:
                pauses, furthest = iter(PAUSES), partial.stat().st_size
            asked = cause.headers.get("Retry-After", "").strip() if isinstance(cause, HTTPError) else ""
            wait = int(asked) if asked.isdigit() else mktime_tz(at) - time.time() if (at := parsedate_tz(asked)) else 0
            if not (pause := next(pauses, 0)) or wait > LONGEST_PAUSE:
                raise
            note(f"the download broke off ({cause}); trying again in {max(pause, wait):.0f} s")
            time.sleep(max(pause, wait))
            answered = True


def fetch_rest(url: str, partial: Path) -> bool:
    """Add what the server sends, and say whether that is known to be the end."""
    have = partial.stat().st_size
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={have}-"} if have else {}), timeout=30)
    except HTTPError as error:
        if error.code == 416 and have:  # nothing lies beyond what we have
            if error.headers["Content-Range"] == f"bytes */{have}":
                return True
            partial.write_bytes(b"")
        raise (Unreachable if error.code in (408, 416, 429) or error.code >= 500 else Hopeless)(error) from None
    except (OSError, HTTPException) as error:
        raise Unreachable(getattr(error, "reason", error)) from None
    if response.headers.get_content_type() == "text/html":
        raise Hopeless("a web page came instead of the file")
    total = response.length
    if response.status == 206:  # a part may end early, so only the header knows the whole length
        part = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", response.headers.get("Content-Range", ""))
        if not part or int(part[1]) not in (0, have):
            raise Hopeless("the server sent another part than the one asked for")
        have, total = int(part[1]), int(part[2]) if part[2] else None
    else:
        have = 0
    bar = tqdm(total=total, initial=have, unit="B", unit_scale=True, desc=partial.stem, mininterval=1)
    with response, bar, partial.open("ab" if have else "wb") as file:
        while True:
            try:
                chunk = response.read1(1 << 20)
            except (OSError, HTTPException) as error:
                raise Unreachable(error) from None
            if not file.tell() and (not chunk and not total or WEB_PAGE.match(chunk)):
                raise Hopeless("a web page came instead of the file" if chunk else "the reply was empty")
            if not chunk:
                break
            bar.update(file.write(chunk))
    if total is not None and partial.stat().st_size != total:
        raise Unreachable("the connection dropped")
    return total is not None or (response.chunked and response.status == 200)  # chunks have an end mark


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_file(url: str, sha256: str, size: str, advice: str, path: str | Path | None) -> Path:
    """A published model's weights: at `path`, the file or its folder, or else downloaded once."""
    model, *_, name = url.split("/")[4:]
    file = Path(path or download(url, cache_folder() / "downloads" / model / name, size, advice, sha256)).expanduser()
    if digest(file := file / name if file.is_dir() else file) != sha256:
        raise UserError(f"{file} is another file than {url}, or is cut off: its SHA-256 is wrong")
    return file
