"""Writing files so that a crash leaves the old one or the new one, and never half of either."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "object-centric"


def masks_elsewhere(data: str, masks: str) -> Path | None:
    """The file or folder that `--masks` names, unless it is a text to look for within `--data`."""
    path = Path(masks).expanduser()
    within = not path.is_absolute() and ".." not in path.parts and (Path(data).expanduser() / path).exists()
    return path.resolve() if masks and path.exists() and not within else None


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")
