"""MultiShapeNet, "MSN-easy" (Stelzner et al. 2021), in its authors' layout or in the one L2C's code reads.

authors   images/img_SCENE_VIEW.png   masks/masks_SCENE_VIEW.png   metadata.npz
L2C       train/ANY/..image...png     train/ANY/..mask...npy       and the same under val/
"""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from support.datasets import archives, images
from support.datasets.cache import Block, key
from support.readers import image_scene, once, optional, scene

AUTHORS = r"(?P<kind>img|masks)_(?P<scene>\d+)_(?P<view>\d+)\.png"
L2C = r"(?P<split>train|val|test)/(?P<stem>[^/]+/[^/]*(?:image|mask)[^/]*)\.(?P<suffix>png|npy)"


def authors_key(number: int, view: int) -> str | None:
    """The authors' split by scene. Training takes every view, and scoring the first."""
    group = "train" if number < 80_000 else "val" if number < 85_000 else "test" if number >= 90_000 else None
    return f"{key(number, group)}-{view}" if group == "train" or (group and view == 0) else None


def mask_scene(name: str, where: str, size: int, content: bytes) -> Block:
    if content.startswith(b"\x93NUMPY"):  # L2C's layout counts from 1, the background
        ids = np.load(io.BytesIO(content)).squeeze().astype(int).clip(min=1) - 1
    else:
        ids = np.asarray(images.opened(content, where))
    if ids.ndim != 2 or ids.max() > 4:
        raise ValueError("a mask must be one channel of at most 5 ids")
    return scene(name, masks=images.fit_mask_by_corners(ids.astype(np.uint8), size))


def read(paths: list[Path], size: int) -> Iterator[Block]:
    numbers: dict[str, int] = {}
    shapes: list[np.ndarray] = []

    def jobs() -> Iterator[tuple[archives.Member, Callable[[bytes], Block]]]:
        for found, member in once(paths, rf"{AUTHORS}|{L2C}|metadata\.npz"):
            if found["kind"]:
                name, is_image = authors_key(int(found["scene"]), int(found["view"])), found["kind"].lower() == "img"
                if name and is_image:
                    numbers[name] = int(found["scene"])
            elif found["split"]:
                is_image = found["suffix"].lower() == "png"
                wanted = ("image" if is_image else "mask") in found["stem"].split("/")[1]
                name = f"{found['split'].lower()}/{found['stem'].replace('mask', 'image')}" if wanted else None
            else:
                with archives.naming(member.where):
                    shapes.append(np.load(io.BytesIO(member.read()))["shape"])
                continue
            if name:
                decode = partial(image_scene if is_image else mask_scene, name, member.where, size)
                yield member, decode if is_image else partial(optional, member.where, decode)

    yield from archives.decode_all(jobs())
    if shapes and numbers:
        with archives.naming("metadata.npz"):
            shape = shapes[0][list(numbers.values())].astype(np.float32)
            shape = np.pad(shape, ((0, 0), (max(0, 5 - shape.shape[1]), 0)))  # a row for the background, if it has none
        yield (
            list(numbers),
            {"shape": shape, "visibility": ((shape > 0) | (np.arange(shape.shape[1]) == 0)).astype(np.float32)},
        )
