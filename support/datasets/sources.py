"""From a dataset's description to its cached arrays: finding the files, and noticing when they have changed."""

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from support import UserError, note
from support.datasets import archives, cache, generators, images
from support.datasets.cache import Arrays, Block
from support.datasets.download import download
from support.files import cache_folder, masks_elsewhere

READERS = 2  # raise it whenever a reader's output changes; cache.VERSION would also cost the downloads again
GENERATED = {"train": range(60_000), "val": range(60_000, 61_000), "test": range(61_000, 63_000)}


@dataclass(frozen=True)
class Dataset:
    size: int  # the side of an image in the papers
    slots: int  # at least one for each object, and one for the background
    read: Callable[..., Iterable[Block]] | None = None
    # Scenes by number, so that a missing file cannot shift a split. If empty, the files name their split.
    splits: dict[str, range] = field(default_factory=dict)
    files: str = "*"  # which archives or record files in a folder to read
    urls: dict[str, str] = field(default_factory=dict)  # address -> size
    fetch_from: str = ""  # where a person must go, if there is no address
    generate: Callable[..., Arrays] | None = None


def locate(path: Path, pattern: str) -> list[Path]:
    """What to read, given a file, or a folder that holds loose files, archives named like `pattern`, or both."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    named = [f for f in sorted(path.iterdir()) if fnmatch(f.name.lower(), pattern) and not archives.is_hidden(f.name)]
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


def generated_numbers(split: str) -> range:
    return GENERATED.get(split, range(GENERATED["test"].stop))


def generated(dataset: Dataset, size: int, numbers: range) -> Iterator[Block]:
    """Each thousand scenes have a random stream of their own, so the splits share none."""
    assert dataset.generate
    drawn_size = size if dataset.generate is generators.textured else dataset.size
    for first in numbers[::1000]:
        arrays = dataset.generate(np.random.default_rng(first + 1), 1000, drawn_size)
        yield [cache.key(first + i) for i in range(1000)], images.resized(arrays, size)


def downloaded(name: str, dataset: Dataset, read: Callable[[list[Path]], Iterable[Block]]) -> Iterator[Block]:
    if not dataset.urls:
        hint = f"fetch it from {dataset.fetch_from}" if dataset.fetch_from else "a folder of your images"
        raise UserError(f"{name} needs --data PATH: {hint}")
    instead = "--source generated" if dataset.generate else "--dataset textured"
    advice = f"fetch the files yourself and name them with --data PATH; {instead} needs no download and runs now"
    note(f"{name} is a download of {' + '.join(dataset.urls.values())}; {instead} needs none")
    home = cache_folder() / "downloads" / name
    yield from read([download(url, home / url.rsplit("/", 1)[1], size, advice) for url, size in dataset.urls.items()])


def converted(
    name: str, dataset: Dataset, path: Path | None, source: str, size: int, split: str, own: dict[str, str]
) -> Arrays:
    """Scenes sorted by key, from the cache: all of a dataset's splits, or just this one if it is generated."""
    if source == "generated":
        assert dataset.generate
        numbers, title = generated_numbers(split), f"{name}-generated-{size}-{split}"
        code = Path(inspect.getfile(dataset.generate)).read_bytes()  # whoever edits a generator gets new scenes
        return cache.cached(title, code, generated(dataset, size, numbers), len(numbers))
    assert dataset.read
    read, title = partial(dataset.read, size=size), f"{name}-{size}"
    needed = None if split == "all" else max((numbers.stop for numbers in dataset.splits.values()), default=None)
    if "tfrecord" in dataset.files:  # up to a million records, of which the splits need the first few
        read, title = partial(read, stop=needed), f"{title}-{needed or 'all'}"
    if not path:  # the downloads are no part of the state, so they may be deleted once converted
        return cache.cached(title, None, downloaded(name, dataset, read), needed)
    paths = locate(path, dataset.files)
    if own:  # archives that lie among one's own images are not opened, but masks may be kept elsewhere
        paths = [path, *filter(None, [masks_elsewhere(str(path), own["masks"])])]
    title += f"-{cache.short_hash((path.resolve(), own))}"
    return cache.cached(title, (READERS, state_of(paths)), read(paths, **own), needed)


def summary(arrays: Arrays, where: str) -> str:
    """One line on all that was found. A reader's remarks are kept with the arrays, so every run repeats them."""
    counts = f"images {len(arrays['keys']):,}, with masks {np.sum(arrays.get('masks.has', 0)):,}"
    remarks, faults, orphans = (list(arrays.get(f"{name}.only", ())) for name in ("remarks", "faults", "masks"))
    if faults:
        remarks.append(f"labels left out: {len(faults):,}, the first because {faults[0]}")
    if orphans:
        remarks.append(f"masks left out as they have no image: {len(orphans):,}, such as {orphans[0]}")
    return "; ".join([f"{where}: {counts}", *remarks])


def rows_of(arrays: Arrays, split: str, numbers: range | None, where: str) -> slice:
    """A split is one stretch of the sorted keys: a range of numbers, a group such as "val/", or everything."""
    keys = arrays["keys"]
    low, high = ("", "\U0010ffff") if split == "all" else (f"{split}/", f"{split}0")  # "0" sorts just after "/"
    if numbers:
        low, high = cache.key(numbers.start), cache.key(numbers.stop)
        present = {*keys.tolist(), *arrays.get("seen.only", [])}  # "seen": scenes that a reader filtered out
        if missing := [number for number in numbers if cache.key(number) not in present]:
            raise UserError(
                f"{where} lacks {len(missing):,} of the {len(numbers):,} scenes of the {split} split, from "
                f"number {missing[0]:,}: add the missing part, or use --split all for whatever is there"
            )
    first, stop = np.searchsorted(keys, [low, high])
    if first == stop:
        raise UserError(f"{where} has no scenes in the {split} split: add them, or use --split all")
    return slice(first, stop)


def computed(name: str, source: object, state: object, parts: Iterable[np.ndarray], total: int) -> np.ndarray:
    """An array that follows from a `source` of `total` images. Its `parts` are computed once, and kept on disk."""
    numbers = map(cache.key, range(total))
    blocks = (([next(numbers) for _ in part], {"latents": part}) for part in parts)
    return cache.cached(f"{name}-{cache.short_hash(source)}", state, blocks, total)["latents"]
