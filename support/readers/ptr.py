"""PTR (Hong et al. 2021): for each scene a PNG, and a JSON whose objects carry run-length masks."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from support.datasets import archives, images
from support.datasets.cache import Block, key
from support.readers import code, image_scene, once, optional, rle, scene, table

CATEGORIES = "Chair Table Bed Refrigerator Cart"


def key_of(filename: str) -> str:
    _, split, number = Path(filename).stem.split("_")
    return key(int(number), split.lower())


def label_scene(size: int, content: bytes) -> Block:
    labels = json.loads(content)
    objects = labels["objects"]
    ids = np.zeros((600, 800), np.uint8)  # there is no background mask: it is what no object covers
    for number, o in reversed(list(enumerate(objects, 1))):
        ids[rle.coco(o["obj_mask"]["counts"], *ids.shape)] = number
    properties = table(
        7,
        shape=[code(CATEGORIES, o["category"]) for o in objects],
        position=[o["3d_coords"] for o in objects],
        pixel_coords=[o["pixel_coords"] for o in objects],
    )
    return scene(key_of(labels["image_filename"]), masks=images.fit_mask_by_corners(ids, size), **properties)


def read(paths: list[Path], size: int) -> Iterator[Block]:
    """The split is in each file's name, so the folders may be the authors' or L2C's."""
    return archives.decode_all(
        (
            member,
            partial(optional, member.where, partial(label_scene, size))
            if found[1].lower() == "json"
            else partial(image_scene, key_of(member.name), member.where, size),
        )
        for found, member in once(paths, r"PTR_[a-z]+_\d+\.(png|json)")
    )
