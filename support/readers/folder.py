"""The user's own images, with or without masks: a folder, an archive of one, or an .npz file.

The mask of `a/b.jpg` is `masks/a/b.png` or `a/b_mask.png`, and that of `images/b.jpg` is `masks/b.png`.
"""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from support import UserError, note
from support.datasets import archives, images
from support.datasets.cache import Block
from support.readers import scene

FILES = rf"[^/]*\.(?:{images.SUFFIXES}|npy|heic|heif|avif)"
MASK = re.compile(r"(?:^|(?<=/))masks?/|[_.-]masks?(?=\.\w+$)", re.IGNORECASE)
DECORATION = re.compile(r"(?:^|(?<=/))(?:masks?|images?|imgs?)/|(?:[_.-](?:masks?|image|img))?\.\w+$", re.IGNORECASE)
SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def assign_splits(names: list[str]) -> dict[str, str]:
    """Subfolders called train, val and test decide. One image in ten fills each split that has none."""
    named = {
        name: next((SPLITS[part] for part in name.lower().split("/")[:-1] if part in SPLITS), "train") for name in names
    }
    lacking = [split for split in ("test", "val") if split not in named.values()]
    for index, name in enumerate(sorted(name for name, split in named.items() if split == "train")):
        if 1 <= index % 10 <= len(lacking):
            named[name] = lacking[index % 10 - 1]
    return {name: f"{split}/{name}" for name, split in named.items()}


def pair(found: list[archives.Member]) -> tuple[dict[str, str], dict[str, str]]:
    """The key of each image, and of each mask."""
    masks = [member for member in found if MASK.search(member.name)]
    photos = [member for member in found if not MASK.search(member.name) and not member.name.lower().endswith(".npy")]
    for photo in photos:
        if photo.name.lower().endswith(("heic", "heif", "avif")):
            raise UserError(f"{photo.where} is in a format that is not read here; export it as JPEG or PNG")
    keys = assign_splits([photo.name for photo in photos])
    by_stem: dict[str, list[str]] = {}
    for photo in photos:
        by_stem.setdefault(DECORATION.sub("", photo.name), []).append(photo.name)
    mask_of: dict[str, str] = {}
    for mask in masks:
        owners = by_stem.get(DECORATION.sub("", mask.name), [])
        if len(owners) > 1 or (owners and owners[0] in mask_of):
            raise UserError(f"the mask {mask.where} fits several images, or is not the only mask of {owners[0]}")
        if owners:
            mask_of[owners[0]] = mask.name
        else:
            note(f"the mask {mask.where} has no image, and is left out")
    # A split may have no masks at all. In one that has some, a missing one would skew the scores.
    labelled = {keys[name].split("/")[0] for name in mask_of}
    for photo in photos:
        if photo.name not in mask_of and keys[photo.name].split("/")[0] in labelled:
            raise UserError(f"{photo.where} has no mask, though other images have")
    return keys, {mask: keys[name] for name, mask in mask_of.items()}


def read(paths: list[Path], size: int) -> Iterator[Block]:
    if paths[0].suffix.lower() == ".npz":
        yield from read_arrays(paths[0], size)
        return
    image_keys, mask_keys = pair([member for _, member in archives.members(paths, FILES)])

    def decode(member: archives.Member, content: bytes) -> tuple[Block, tuple[int, ...], str]:
        if member.name.lower().endswith(".npy"):
            ids = images.small_ids(np.load(io.BytesIO(content)).squeeze(), member.where)
            return scene(mask_keys[member.name], masks=images.fit_mask(ids, size)), ids.shape[::-1], member.where
        image = images.opened(content, member.where)
        with images.turn(image):
            if member.name in mask_keys:
                block = scene(mask_keys[member.name], masks=images.fit_mask(images.as_ids(image, member.where), size))
            else:
                image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes much faster at a fraction of its size
                block = scene(image_keys[member.name], images=images.fit_image(images.as_rgb(image), size))
        return block, image.size, member.where

    first: dict[str, tuple[int, ...]] = {}  # the size of a scene's image or mask, whichever came first
    for block, (width, height), where in archives.decode_all(
        (member, partial(decode, member))
        for _, member in archives.members(paths, FILES)
        if member.name in image_keys or member.name in mask_keys
    ):
        # A mask of another size is fine if it has the same proportions, to within a pixel of rounding.
        other_width, other_height = first.setdefault(block[0][0], (width, height))
        if abs(width * other_height - height * other_width) > max(width, height, other_width, other_height):
            raise UserError(
                f"{where} and its {'image' if 'masks' in block[1] else 'mask'} have different proportions: "
                f"{width}:{height} against {other_width}:{other_height}"
            )
        yield block


def read_arrays(path: Path, size: int) -> Iterator[Block]:
    """An .npz of `images` (N, H, W, 3) in uint8, and perhaps `masks` (N, H, W)."""
    with archives.naming(path), np.load(path) as file:
        if sum(info.file_size for info in file.zip.infolist()) > 1 << 30:
            raise UserError(
                f"{path} unpacks to more than 1 GB, the limit for an .npz file; save the images as a folder"
            )
        arrays = {name.removesuffix("s"): file[name] for name in file if name.removesuffix("s") in ("image", "mask")}
        pixels, masks = arrays.get("image"), arrays.get("mask")
        if (
            pixels is None
            or pixels.dtype != np.uint8
            or pixels.shape[3:] != (3,)
            or (masks is not None and masks.shape != pixels.shape[:3])
        ):
            raise ValueError("it needs `images` (N, H, W, 3) in uint8, and may have `masks` (N, H, W)")
    for index, key in enumerate(assign_splits([f"{index:09d}" for index in range(len(pixels))]).values()):
        yield scene(key, images=images.fit_image(Image.fromarray(pixels[index]), size))
        if masks is not None:
            yield scene(key, masks=images.fit_mask(images.small_ids(masks[index], f"{index} of {path}"), size))
