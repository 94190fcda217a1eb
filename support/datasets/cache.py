"""The converted form of a dataset: one .npy file for each array, with the scenes in key order.

A reader yields blocks of (keys, arrays). A scene's image, mask and properties may come in separate
blocks, in any order, as they do in an archive. Blocks go straight to disk and are sorted there, so
memory does not grow with the pixels. A block of `renamed` gives earlier keys their final names,
and the key of a block of `remarks` or `faults` is a text for the user.
"""

import errno
import hashlib
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from support import UserError
from support.datasets.images import UNLABELLED
from support.files import atomic, cache_folder

VERSION = 1  # of the files' layout
LEADS = ("images", "latents")  # a scene exists if it has one of these
Arrays = dict[str, np.ndarray]
Block = tuple[list[str], Arrays]


def key(number: int, group: str = "") -> str:
    """Keys sort as text, and a split is either a range of numbers or a group."""
    return f"{group}/{number:09d}"


def short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def cached(name: str, state: object, blocks: Iterable[Block], total: int | None = None) -> Arrays:
    """The arrays called `name`, memory-mapped. `blocks` is read only if the source's `state` has changed.

    `keys` lists the scenes. For each array A, `A.has` says which scenes have it, and `A.only` lists
    the keys that came with A but without an image.
    """
    home = cache_folder() / "converted" / name
    folder = home / short_hash((VERSION, state))
    if not folder.is_dir():
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):  # of two runs that start together, one converts and one waits
            if not folder.is_dir():
                draft = home / "draft"
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    convert(blocks, draft, name, total)
                    draft.rename(folder)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    raise UserError(f"the disk of {home} is full; make room, or move XDG_CACHE_HOME") from None
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
                for outdated in set(home.glob("?" * 12)) - {folder}:
                    shutil.rmtree(outdated, ignore_errors=True)
    try:
        return {path.stem: np.load(path, mmap_mode="c") for path in folder.glob("*.npy")}
    except ValueError, EOFError:
        raise UserError(f"the cache in {folder} is damaged; delete that folder, and it will be made again") from None


def convert(blocks: Iterable[Block], folder: Path, title: str, total: int | None) -> None:
    spools: dict[str, tuple[IO[bytes], list[str], np.ndarray]] = {}  # name -> file, keys, an empty row
    with ExitStack() as stack:
        with tqdm(total=total, desc=f"preparing {title}", unit=" scenes", delay=1, mininterval=1) as bar:
            for keys, arrays in blocks:
                if "renamed" in arrays:
                    new = dict(zip(arrays.pop("renamed"), keys, strict=True))
                    for _, written, _ in spools.values():
                        written[:] = [new.get(key, key) for key in written]
                for name, values in arrays.items():
                    if name not in spools:
                        blank = np.full(values.shape[1:], UNLABELLED * (name == "masks"), values.dtype)
                        spools[name] = stack.enter_context((folder / name).open("w+b")), [], blank
                    spools[name][0].write(np.ascontiguousarray(values, spools[name][2].dtype).data)
                    spools[name][1].extend(keys)
                counted = next((name for name in ("seen", *LEADS) if name in spools), None)
                bar.update(len(keys) * (counted in arrays))

        lead = next((spools[name] for name in LEADS if name in spools), None)
        scenes = np.unique(np.array(lead[1] if lead else [], str))
        small = {"keys": scenes}
        for name, (spool, keys, blank) in spools.items():
            known, rows = np.unique(np.array(keys, str), return_index=True)
            if len(known) < len(keys):
                twice = keys[np.setdiff1d(np.arange(len(keys)), rows)[0]]
                raise UserError(f"the files of {title} hold scene {twice.lstrip('/')} twice ({name}); give one copy")
            at = np.searchsorted(known, scenes).clip(max=len(known) - 1)
            small[f"{name}.has"] = known[at] == scenes
            small[f"{name}.only"] = np.setdiff1d(known, scenes, assume_unique=True)
            with atomic(folder / f"{name}.npy") as file:
                header = {"descr": blank.dtype.str, "fortran_order": False, "shape": (len(scenes), *blank.shape)}
                np.lib.format.write_array_header_1_0(file, header)
                for row in np.where(small[f"{name}.has"], rows[at], -1).tolist():
                    spool.seek(max(row, 0) * blank.nbytes)
                    file.write(spool.read(blank.nbytes) if row >= 0 else blank.tobytes())
            spool.close()
            (folder / name).unlink()
    for name, values in small.items():
        with atomic(folder / f"{name}.npy") as file:
            np.save(file, values)
