"""The files of a dataset, from folders, zip files or tar files alike. Nothing is unpacked to disk."""

import gzip
import io
import json
import os
import re
import tarfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from support import UserError

ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")
LARGEST_FILE = 256 << 20  # of those read whole: one image, one mask, one scene's labels
LARGEST_ARRAY = 1 << 30
LARGEST_ITEM = 32 << 20  # one entry of a long JSON list


class Member(NamedTuple):
    name: str  # its path inside the folder or the archive
    where: str  # how to name it to the user
    size: int
    open: Callable[[], IO[Any]]  # in a tar file, only until the next member

    def read(self) -> bytes:
        if self.size > (limit := LARGEST_ARRAY if self.name.lower().endswith((".npy", ".npz")) else LARGEST_FILE):
            raise UserError(f"{self.where} has {self.size >> 20:,} MB; the limit for such a file is {limit >> 20:,} MB")
        with naming(self.where), self.open() as file:
            return file.read()


@contextmanager
def naming(where: str | Path) -> Iterator[None]:
    """Turn the many ways in which a decoder fails into one error that names the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError | MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        reason = re.sub(r" ?<.* at 0x\w+>", "", str(error)) or type(error).__name__
        raise UserError(f"{where} is cut off, corrupt or not in the expected format ({reason})") from None


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(ARCHIVES)


def is_hidden(name: str) -> bool:
    return any(part == "__MACOSX" or (part.startswith(".") and part not in (".", "..")) for part in name.split("/"))


def is_run_folder(path: str) -> bool:
    """With `--data .`, a run's own pictures must not become its data."""
    return os.path.exists(f"{path}/config.json") and any(
        os.path.exists(f"{path}/{name}") for name in ("latest.png", ".lock")
    )


def listing(folder: Path) -> list[str]:
    """The relative paths of the visible files below a folder. Links are followed, but not in circles."""

    def walk(path: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(path)) not in above and not (above and is_run_folder(path)):
            for entry in os.scandir(path):
                if is_hidden(entry.name) or re.search(r"(^|/)runs/[\w-]+-preview.png$", prefix + entry.name):
                    continue
                if entry.is_dir():
                    yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
                else:
                    yield prefix + entry.name

    return sorted(walk(str(folder), "", frozenset()))


def members(paths: list[Path], pattern: str) -> Iterator[tuple[re.Match[str], Member]]:
    """The files whose path ends in `pattern`, in whatever order they are stored."""
    wanted = re.compile(f"(?:^|/)(?:{pattern})$", re.IGNORECASE)
    for path in paths:
        for member in members_of(path, lambda name: bool(wanted.search(name)) and not is_hidden(name)):
            found = wanted.search(member.name)
            assert found
            yield found, member


def members_of(path: Path, wanted: Callable[[str], bool]) -> Iterator[Member]:
    if not is_archive(path) or path.is_dir():
        root, names = (path, listing(path)) if path.is_dir() else (path.parent, [path.name])
        for name in filter(wanted, names):
            file = root / name
            yield Member(name, str(file), file.stat().st_size, partial(file.open, "rb"))
    elif path.suffix.lower() == ".zip":
        with naming(path), zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if not info.is_dir() and wanted(info.filename):
                    name = info.filename
                    yield Member(name, f"{name} in {path}", info.file_size, partial(archive.open, info))
    else:
        with path.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b"  # browsers sometimes gunzip and keep the name
        with naming(path), gzip.open(path) if zipped else path.open("rb") as stream:
            tar: Any = tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16)  # noqa: SIM115
            while entry := tar.next():
                tar.members.clear()
                if entry.isfile() and wanted(entry.name):
                    name = entry.name.removeprefix("./")
                    yield Member(name, f"{entry.name} in {path}", entry.size, partial(tar.extractfile, entry))
            # tarfile takes any bad header for the end. A true end has a second block of zeros.
            if tar.fileobj.read(512) != bytes(512):
                raise EOFError("its end marker is missing")
            while stream.read(1 << 20):  # gzip's checksum comes last
                pass


def decode_all[T](jobs: Iterable[tuple[Member, Callable[[bytes], T]]]) -> Iterator[T]:
    """Read each member in turn and decode on all cores: Pillow and zlib release the interpreter's lock."""

    def run(decode: Callable[[bytes], T], content: bytes, where: str) -> T:
        with naming(where):
            return decode(content)

    workers = os.cpu_count() or 1
    waiting: deque[tuple[Future[T], int]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for member, decode in jobs:
            waiting.append((pool.submit(run, decode, member.read(), member.where), member.size))
            while len(waiting) > 4 * workers or sum(size for _, size in waiting) > LARGEST_FILE:
                yield waiting.popleft()[0].result()
        for future, _ in waiting:
            yield future.result()


class Unseekable(io.RawIOBase):
    """A streamed tar member cannot even say whether it can seek, which TextIOWrapper asks."""

    def __init__(self, file: Any) -> None:
        self.readinto = file.readinto  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


def json_items(member: Member, chunk: int = 1 << 20) -> Iterator[Any]:
    """The entries of a JSON list, or of an object's list `scenes`, one at a time; else the object itself.

    BDD100k's labels are one list of over a gigabyte, which `json.load` would turn into several.
    """
    with naming(member.where), member.open() as raw:
        file = io.TextIOWrapper(io.BufferedReader(Unseekable(raw)), "utf-8-sig")
        text, decoder, separator = file.read(max(chunk, 1 << 16)), json.JSONDecoder(), re.compile(r"[\s,]*")
        start = re.match(r'\s*\[|.*?"scenes"\s*:\s*\[', text, re.DOTALL)
        if not start:
            yield json.loads(text + file.read(LARGEST_ITEM))
            return
        at = start.end()
        while True:
            at = separator.match(text, at).end()  # type: ignore[union-attr]
            if text.startswith("]", at):
                return
            try:
                item, at = decoder.raw_decode(text, at)
            except json.JSONDecodeError:
                if len(text) - at > LARGEST_ITEM or not (more := file.read(chunk)):
                    raise
                text, at = text[at:] + more, 0
            else:
                yield item
