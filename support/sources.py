"""Finding a dataset's files on disk, and noticing when they have changed."""

import hashlib
import os
from fnmatch import fnmatch
from pathlib import Path

from support import UserError, archives


def locate(path: Path, pattern: str) -> list[Path]:
    """What to read, given a file, or a folder that holds loose files, archives named like `pattern`, or both."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    named = [
        file
        for file in sorted(path.iterdir())
        if fnmatch(file.name.lower(), pattern) and not archives.is_hidden(file.name)
    ]
    if "tfrecord" not in pattern:
        return [path, *filter(archives.is_archive, named)]
    records = [file for file in named if file.suffix not in (".part", ".lock")]
    if len(records) != 1:
        raise UserError(f"{path} holds {len(records)} files named like {pattern}; give --data the record file itself")
    return records


def state_of(paths: list[Path]) -> str:
    """Changes with any file's name, length or date."""
    state = hashlib.sha256()
    for root in paths:
        files = [f"{root}/{name}" for name in archives.listing(root)] if root.is_dir() else [str(root)]
        for file in filter(os.path.exists, files):  # a broken link matters only if a reader wants it
            about = os.stat(file)
            state.update(repr((file.removeprefix(str(root)), about.st_size, about.st_mtime_ns)).encode())
    return state.hexdigest()
