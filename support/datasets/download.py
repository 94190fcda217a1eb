"""Downloads that state their size, resume, and never leave a partial file under the final name."""

import hashlib
import time
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from tqdm import tqdm

from support import UserError, note
from support.files import cache_folder

ATTEMPTS = 3  # in a row that bring no new byte


class Unreachable(Exception):
    """The fault is the network's or the server's, not the disk's."""


def download(url: str, path: Path, size: str, advice: str, sha256: str | None = None) -> Path:
    """Fetch `url` unless `path` exists. `advice` tells the user what to do if that fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".part")
    with FileLock(path.with_name(path.name + ".lock")):
        if path.exists():
            return path
        note(f"downloading {url} ({size}) to {path.parent}")
        partial.touch()
        failures, furthest = 0, partial.stat().st_size
        while True:
            try:
                fetch_rest(url, partial)
                break
            except Unreachable as error:
                reached = partial.stat().st_size
                failures, furthest = 0 if reached > furthest else failures + 1, max(furthest, reached)
                if failures == ATTEMPTS:
                    raise UserError(
                        f"could not download {url} ({error}): run this again to resume, or {advice}"
                    ) from None
                time.sleep(0.5 * failures)
        if sha256 and digest(partial) != sha256:
            partial.unlink()
            raise UserError(f"what {url} sent does not have the published SHA-256: run this again, or {advice}")
        partial.replace(path)
    return path


def fetch_rest(url: str, partial: Path) -> None:
    have = partial.stat().st_size
    try:
        response = urlopen(Request(url, headers={"Range": f"bytes={have}-"} if have else {}), timeout=30)
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError) and error.code == 416:  # nothing lies beyond what we have
            if error.headers["Content-Range"] == f"bytes */{have}":
                return
            partial.write_bytes(b"")
        raise Unreachable(getattr(error, "reason", error)) from None
    if response.headers.get_content_type() == "text/html":
        raise Unreachable("a web page came instead of the file")
    have *= response.status == 206  # any other answer starts from the first byte
    total = None if response.length is None else have + response.length
    bar = tqdm(total=total, initial=have, unit="B", unit_scale=True, desc=partial.stem, mininterval=1)
    with response, bar, partial.open("ab" if have else "wb") as file:
        while True:
            try:
                chunk = response.read1(1 << 20)
            except (OSError, HTTPException) as error:
                raise Unreachable(error) from None
            if not chunk:
                break
            bar.update(file.write(chunk))
    if total is not None and partial.stat().st_size != total:
        raise Unreachable("the connection dropped")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def weights_file(url: str, sha256: str, size: str, advice: str, path: str | Path | None) -> Path:
    """A published model's weights: at `path`, the file or its folder, or else downloaded once."""
    model, *_, name = url.split("/")[4:]
    file = Path(path or download(url, cache_folder() / "downloads" / model / name, size, advice, sha256)).expanduser()
    if digest(file := file / name if file.is_dir() else file) != sha256:
        raise UserError(f"{file} is not the published {model}, or is cut off: its SHA-256 is wrong")
    return file
