"""Super-CLEVR (Li et al. 2023): a zip of PNGs, and one JSON of all scenes with run-length masks."""

import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from support.datasets import archives, images
from support.datasets.cache import Block, key
from support.readers import code, image_scene, once, optional, rle, scene, table
from support.readers.clevrtex import COLOURS

TRAIN = 20_000
IMAGE = r"superCLEVR_new_(\d+)\.png"
SHAPES = (
    "suv wagon minivan sedan truck addi articulated regular double school chopper dirtbike scooter cruiser "
    "jet fighter biplane airliner road utility mountain tandem"
)


def label_scene(size: int, labels: dict[str, Any]) -> Block:
    number, objects = int(re.findall(IMAGE, labels["image_filename"])[0]), labels["objects"]
    arrays = table(
        11,
        shape=[code(SHAPES, o["shape"]) for o in objects],
        color=[code(COLOURS, o["color"]) for o in objects],
        material=[code("rubber metal", o["material"]) for o in objects],
        size=[code("large small", o["size"]) for o in objects],
        position=[o["3d_coords"] for o in objects],
        pixel_coords=[o["pixel_coords"][0] for o in objects],
    )
    if "obj_mask_box" in labels:
        ids = np.zeros((480, 640), np.uint8)
        for index in range(len(objects)):
            box, runs = labels["obj_mask_box"].get(str(index), {}).get("obj", ([0], ""))
            if any(box):  # a hidden object has an empty box
                ids[rle.decimal(runs, *ids.shape)] = index + 1
        arrays["masks"] = images.fit_mask(ids, size)
    return scene(key(number), **arrays)


def read(paths: list[Path], size: int) -> Iterator[Block]:
    grounds: dict[str, bytes] = {}  # each training scene's background pixels, compressed to a few hundred bytes
    labelled = set()
    for _, member in once(paths, r"superCLEVR_(?:scenes|new_\d+)\.json"):
        for index, labels in enumerate(archives.json_items(member)):
            (name,), arrays = optional(f"scene {index} of {member.where}", partial(label_scene, size), labels)
            if "masks" in arrays and name < key(TRAIN):
                grounds[name] = zlib.compress((arrays["masks"] == 0).tobytes())
            if name not in labelled:
                labelled.add(name)
                yield [name], arrays

    def tinted(number: int, where: str, content: bytes) -> Block:
        """L2C gives the grey ground a random colour, and does not say how. We tint it, which keeps its shadows.

        The colour is fixed for each scene, here, so that the cached latents show the same picture.
        """
        keys, arrays = image_scene(key(number), where, size, content)
        if key(number) in grounds:
            ground = np.frombuffer(zlib.decompress(grounds[key(number)]), bool).reshape(size, size)
            tint = np.random.default_rng(number).uniform(0.25, 1.75, (3, 1, 1))
            arrays["images"] = np.where(
                ground, (arrays["images"] * tint).clip(0, 255).round().astype(np.uint8), arrays["images"]
            )
        return keys, arrays

    yield from archives.decode_all(
        (member, partial(tinted, int(found[1]), member.where)) for found, member in once(paths, IMAGE)
    )
