"""DeepMind's Multi-Object Datasets (Kabra et al. 2019): Tetrominoes, Multi-dSprites and CLEVR."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from support.datasets import images
from support.datasets.cache import Arrays, Block, key
from support.readers import tfrecord
from support.readers.tfrecord import Schema


def features(dtype: type, shape: tuple[int, ...], names: str) -> Schema:
    return dict.fromkeys(names.split(), (dtype, shape))


TETROMINOES: Schema = {
    "image": (np.uint8, (35, 35, 3)),
    "mask": (np.uint8, (4, 35, 35)),
    "color": (np.float32, (4, 3)),
    **features(np.float32, (4,), "x y shape visibility"),
}
# Here alone, the masks' entity axis comes after the pixels.
MULTI_DSPRITES: Schema = {
    "image": (np.uint8, (64, 64, 3)),
    "mask": (np.uint8, (64, 64, 5)),
    "color": (np.float32, (5, 3)),
    **features(np.float32, (5,), "x y shape scale orientation visibility"),
}
CLEVR: Schema = {
    "image": (np.uint8, (240, 320, 3)),
    "mask": (np.uint8, (11, 240, 320)),
    "pixel_coords": (np.float32, (11, 3)),
    **features(np.uint8, (11,), "size material shape color"),
    **features(np.float32, (11,), "x y z rotation visibility"),
}


def numbered(path: Path, schema: Schema, stop: int | None, block: int) -> Iterator[Block]:
    for index, arrays in enumerate(tfrecord.examples(path, schema, stop, block)):
        yield [key(index * block + i) for i in range(len(arrays["image"]))], arrays


def as_scenes(arrays: Arrays, planes: np.ndarray) -> Arrays:
    """`planes` (entities, n, H, W) has 255 in one plane for each pixel."""
    masks = np.zeros(planes.shape[1:], np.uint8)
    for entity in range(1, len(planes)):
        masks |= planes[entity] & entity
    return {"images": arrays.pop("image").transpose(0, 3, 1, 2), "masks": masks, **arrays}


def tetrominoes(paths: list[Path], size: int, stop: int | None = None) -> Iterator[Block]:
    for keys, arrays in numbered(paths[0], TETROMINOES, stop, 256):
        yield keys, images.resized(as_scenes(arrays, arrays.pop("mask").swapaxes(0, 1)), size)


def multi_dsprites(paths: list[Path], size: int, stop: int | None = None) -> Iterator[Block]:
    for keys, arrays in numbered(paths[0], MULTI_DSPRITES, stop, 128):
        yield keys, images.resized(as_scenes(arrays, np.moveaxis(arrays.pop("mask"), -1, 0)), size)


def clevr6(paths: list[Path], size: int, stop: int | None = None) -> Iterator[Block]:
    """Scenes of at most 6 objects, cropped and resized as DISA's code does it."""

    def shrink(planes: np.ndarray) -> torch.Tensor:  # the crop is not central, and nothing is antialiased
        return F.interpolate(torch.from_numpy(planes[..., 29:221, 64:256]).float(), 128, mode="bilinear")

    for keys, arrays in numbered(paths[0], CLEVR, stop, 8):
        yield keys, {"seen": np.ones(len(keys), bool)}  # a filtered scene is not a missing one
        # Count the masks that have pixels, before the crop. One of the 7 is the background.
        kept = arrays["mask"].any(axis=(2, 3)).sum(axis=1) <= 7
        if kept.any():
            arrays = {name: values[kept] for name, values in arrays.items()}
            arrays["images"] = shrink(arrays.pop("image").transpose(0, 3, 1, 2)).round().byte().numpy()
            arrays["masks"] = shrink(arrays.pop("mask")).max(dim=1).indices.byte().numpy()
            yield [name for name, keep in zip(keys, kept, strict=True) if keep], images.resized(arrays, size)
