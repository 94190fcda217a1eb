"""One reader for each published format. A reader takes (paths, size) and yields the cache's blocks.

Row k of every property belongs to mask id k, so row 0 is the background. `visibility` is 1 in the
rows that are in use.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from re import Match

import numpy as np

from support import UserError
from support.datasets import archives, images
from support.datasets.cache import Block


def scene(key: str, **arrays: np.ndarray) -> Block:
    return [key], {name: values[None] for name, values in arrays.items()}


def image_scene(key: str, where: str, size: int, content: bytes, share: float = 1) -> Block:
    image = images.opened(content, where)
    with images.turn(image):
        return scene(key, images=images.fit_image(images.as_rgb(image), size, share))


def optional[T](where: str, decode: Callable[[T], Block], content: T) -> Block:
    """Training needs no labels, so a broken one is reported and left out."""
    try:
        with archives.naming(where):
            return decode(content)
    except UserError as error:
        return scene(str(error), faults=np.zeros(()))


def table(entities: int, **columns: list) -> dict[str, np.ndarray]:
    """Each column has a value for each object; the result has `entities` rows, the first for the background."""
    count = len(next(iter(columns.values())))
    if not 0 < count < entities:
        raise ValueError(f"it has {count} objects, and this dataset has 1 to {entities - 1}")
    arrays = {"visibility": (np.arange(entities) <= count).astype(np.float32)}
    for name, values in columns.items():
        arrays[name] = np.zeros((entities, *np.shape(values)[1:]), np.float32)
        arrays[name][1 : count + 1] = values
    return arrays


def code(names: str, name: str) -> int:
    """A category's number, counted from 1."""
    if name not in names.split():
        raise ValueError(f"{name!r} is none of: {names}")
    return names.split().index(name) + 1


def once(paths: list[Path], pattern: str) -> Iterator[tuple[Match[str], archives.Member]]:
    """Each file once, though people often unpack an archive and leave it lying beside its contents."""
    seen = set()
    for found, member in archives.members(paths, pattern):
        if (name := found[0].lstrip("/")) not in seen:
            seen.add(name)
            yield found, member
