"""COCO's instance JSON, which most labelling tools export: polygons or run-length masks for each image."""

import json
from typing import Any

import numpy as np

from support.datasets import images, masks
from support.readers import rle

Entry = tuple[dict[str, Any], list[dict[str, Any]]]  # an image's record, and its objects


def entries(content: bytes) -> dict[str, Entry]:
    """By file name. It is empty for any other JSON, and for one that has only boxes."""
    if b'"segmentation"' not in content.replace(b"\0", b""):
        return {}
    labels = json.loads(content)
    if not (isinstance(labels, dict) and {"images", "annotations"} <= labels.keys()):
        return {}
    found: dict[str, Entry] = {str(image["id"]): (image, []) for image in labels["images"]}
    for one in labels["annotations"]:
        found.get(str(one["image_id"]), ({}, []))[1].append(one)
    if not any(one.get("segmentation") for one in labels["annotations"]):
        return {}
    return {entry[0]["file_name"].replace("\\", "/"): entry for entry in found.values()}


def polygon(points: list[float], height: int, width: int) -> np.ndarray:
    """The pixels whose centres lie inside: those with an odd number of edges to their left."""
    start = np.reshape(points, (-1, 2)).astype(float)
    (x0, y0), (x1, y1), centres = start.T, np.roll(start, -1, axis=0).T, np.arange(height)[:, None] + 0.5
    row, edge = np.nonzero((y0 <= centres) != (y1 <= centres))
    x = x0[edge] + (row + 0.5 - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (row, np.ceil(x - 0.5).clip(0, width).astype(int)), True)
    return np.logical_xor.accumulate(crossings, axis=1)[:, :-1]


def as_ids(entry: Entry, size: tuple[int, int], where: str) -> np.ndarray:
    """Small objects lie on top. A crowd, or an object with only a box, is unlabelled."""
    record, objects = entry
    height, width = int(record.get("height") or size[1]), int(record.get("width") or size[0])
    if height * width > images.MOST_PIXELS:
        raise ValueError(f"it is for an image of {width} x {height}")
    pixels = []
    for one in objects:
        if isinstance(outline := one.get("segmentation"), dict):
            inside = rle.coco(outline["counts"], height, width)
        else:
            x, y, w, h = (0, 0, 0, 0) if outline else one["bbox"]
            pieces = outline or [[x, y, x + w, y, x + w, y + h, x, y + h]]
            pieces = pieces if isinstance(pieces[0], list) else [pieces]
            inside = np.any([polygon(piece, height, width) for piece in pieces], axis=0)
        pixels.append((bool(outline) and not int(one.get("iscrowd") or 0), np.flatnonzero(inside)))
    ids = np.zeros(height * width, np.int32)
    for number, (single, inside) in enumerate(sorted(pixels, key=lambda p: (p[0], -len(p[1]))), 1):
        ids[inside] = number if single else -1
    return masks.numbered(ids.reshape(height, width), where)
