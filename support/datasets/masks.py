"""From the pixels of a user's mask to ids: 0 is the background, 1 to 254 are objects, and 255 is unlabelled."""

import numpy as np
from PIL import Image

from support import UserError
from support.datasets.images import UNLABELLED

MOST_OBJECTS = 254
NEAR = 24  # of 255 levels: compression and resizing move a flat colour by less
CLEAR = -255  # the colour of a transparent pixel, far from all others


def of_image(mask: Image.Image, where: str) -> np.ndarray:
    if mask.mode.startswith(("I", "F")):
        return of_array(np.asarray(mask), where)
    rgba = np.asarray(mask.convert("RGBA"), np.int16)
    colours = np.where(rgba[..., 3:] < 128, CLEAR, rgba[..., :3])
    if (colours[..., :2] == colours[..., 1:]).all():
        return as_ids(colours[..., 0], colours[..., :1], where, lossy=mask.format in ("JPEG", "MPO"))
    if mask.mode != "P":
        return as_ids(packed(colours), colours, where, lossy=mask.format in ("JPEG", "MPO"))
    indices = np.asarray(mask)  # two objects may share a colour, but not an index
    return as_ids(indices, colours, where, void=(indices == 255) & ((indices > 0) & (indices < 255)).any())


def packed(colours: np.ndarray) -> np.ndarray:
    return colours.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)


def of_array(array: np.ndarray, where: str) -> np.ndarray:
    """An id map, a picture in colours, or a plane for each object along the first or the last axis."""
    array = array.squeeze()
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif":
        raise UserError(f"{where} holds {array.dtype} of shape {array.shape}, which is no mask")
    if array.dtype.kind == "f" and (array != array.round()).any():  # soft, from 0 to 1
        array = (255 * array).round()
    if array.ndim == 2:
        values = array.astype(np.int64)
        return as_ids(values, values[..., None], where, void=(values < 0) | (values == 65535) & (values > 0).any())
    if array.shape[0] == array.shape[1] != array.shape[2] or array.shape[2] < min(array.shape[:2]):
        array = np.moveaxis(array, 2, 0)
    one_hot = np.isin(array, (0, array.max())).all() and (array > 0).sum(axis=0).max() <= 1
    if len(array) in (3, 4) and array.dtype == np.uint8 and array.max() > 1 and not one_hot:
        return of_image(Image.fromarray(np.moveaxis(array, 0, 2)), where)
    return of_planes(list(array > array.max() / 2), where)


def of_planes(planes: list[np.ndarray], where: str) -> np.ndarray:
    """Small objects lie on top. If the planes cover everything, the one at the border is the background."""
    ids = np.zeros(planes[0].shape, np.int32)
    for number in np.argsort([-plane.sum() for plane in planes], kind="stable"):
        ids[planes[number]] = number + 1
    return numbered(np.where(ids == at_border(ids)[0], 0, ids) if ids.all() else ids, where)


def at_border(values: np.ndarray) -> tuple[int, float]:
    """The commonest value along the border, and its share there."""
    found, counts = np.unique(np.r_[values[[0, -1]].ravel(), values[:, [0, -1]].ravel()], return_counts=True)
    return found[counts.argmax()], counts.max() / counts.sum()


def as_ids(
    values: np.ndarray, colours: np.ndarray, where: str, void: np.ndarray | None = None, lossy: bool = False
) -> np.ndarray:
    """`values` (H, W) tell the regions apart, and `colours` (H, W, 1 or 3) are what a viewer shows of them."""
    distinct, first, counts = np.unique(values, return_index=True, return_counts=True)
    regions, shown = np.searchsorted(distinct, values), colours.reshape(values.size, -1)[first]
    regions = without_soft_edges(regions, colours, shown, counts, lossy)  # -1 where no region is certain
    if void is not None and len(distinct) > 2:
        regions[void] = -1
    kept = np.flatnonzero(np.bincount(regions.ravel() + 1)[1:])
    if not len(kept) or (regions < 0).mean() > 0.5 and len(distinct) > MOST_OBJECTS:
        raise UserError(f"{where} looks like a photograph; a mask has one flat value for each object")
    grey, levels = shown.shape[1] == 1, shown[kept, 0]
    edge, share = at_border(regions)

    if grey and {*levels} <= {1, 2, 3} and ("trimap" in where.lower() or len(kept) == 3 and shown[edge, 0] == 2):
        return np.array([0, 1, 0, UNLABELLED], np.uint8)[colours[..., 0]]  # the trimap of Oxford's pets
    # The background is transparent. Or else it is white around coloured objects, or black, or all round the border.
    lightest, darkest = shown[kept].max(axis=1), shown[kept].min(axis=1)
    clear, black = kept[lightest == CLEAR], kept[lightest <= NEAR * lossy]
    on_white = not grey and edge in kept[darkest >= 255 - NEAR]
    background = clear if len(clear) else black[:1] if len(black) and not on_white else [edge] * bool(share > 0.5)
    objects = np.setdiff1d(kept, background)

    if grey and len(objects) > 1 and shown[objects[-1], 0] == 255:
        # Among ids, 255 is unlabelled. Among greys that were spread out to be seen, it is the last object.
        gaps = np.diff(np.r_[0, shown[objects, 0]])
        if "trimap" in where.lower():
            regions[np.isin(regions, objects[:-1])] = -1
        elif gaps.min() < 32 and (gaps.min() < 2 or np.ptp(gaps) > 1):
            regions[regions == objects[-1]] = -1
        objects = objects[np.isin(objects, regions)]
    refuse_many(len(objects), where)
    ids = np.zeros(len(distinct) + 1, np.uint8)
    as_they_stand = len(objects) and distinct[objects].min() > 0 and distinct[objects].max() < UNLABELLED
    ids[objects], ids[-1] = distinct[objects] if as_they_stand else np.arange(1, len(objects) + 1), UNLABELLED
    return ids[regions]


def without_soft_edges(
    regions: np.ndarray, colours: np.ndarray, shown: np.ndarray, counts: np.ndarray, lossy: bool
) -> np.ndarray:
    """Antialiasing makes values that fill no square of 2 x 2 pixels, and lie between those of their neighbours."""
    if len(counts) < 3 or not 64 <= np.ptp(shown) <= 255 - CLEAR:  # small or 16-bit ids are no picture
        return regions
    corner = regions[:-1, :-1]
    squares = (corner == regions[1:, :-1]) & (corner == regions[:-1, 1:]) & (corner == regions[1:, 1:])
    flat = 8 * np.bincount(corner[squares], minlength=len(counts)) >= counts
    y, x = np.nonzero(~flat[regions])
    padded = np.pad(colours, ((1, 1), (1, 1), (0, 0)), "edge")
    around = np.stack([padded[y + dy, x + dx] for dy in range(3) for dx in range(3)])
    between = ((around.min(axis=0) < around[4]) & (around[4] < around.max(axis=0))).any(axis=1)
    soft = 2 * np.bincount(regions[y, x], between, len(counts)) > counts
    if not lossy and 3 * soft.sum() < len(counts):  # a few slivers in a hard mask are objects
        return regions
    # The commonest flat colours are the regions. Each takes the colours near it, and the rest is unlabelled.
    new = np.full(len(counts), -1)
    for region in sorted(np.flatnonzero(flat), key=lambda region: -counts[region])[: 4 * MOST_OBJECTS]:
        if new[region] < 0:
            new[(new < 0) & (np.abs(shown - shown[region]).max(axis=1) <= NEAR)] = region
    return new[regions]


def refuse_many(objects: int, where: str) -> None:
    if objects > MOST_OBJECTS:
        raise UserError(f"{where} has {objects:,} objects, and the limit is {MOST_OBJECTS}")


def numbered(ids: np.ndarray, where: str) -> np.ndarray:
    """Ids that fit a byte. Negative ones are unlabelled."""
    objects = np.unique(ids[ids > 0])
    refuse_many(len(objects), where)
    return np.where(ids < 0, UNLABELLED, (np.searchsorted(objects, ids) + 1) * (ids > 0)).astype(np.uint8)
