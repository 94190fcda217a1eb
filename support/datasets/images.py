"""Image and mask files as people save them, read as they look in a viewer."""

import io
from contextlib import nullcontext
from threading import Lock

import numpy as np
from PIL import Image, ImageOps

from support import UserError

MOST_PIXELS = 80_000_000
MOST_OBJECTS = 63
SUFFIXES = "png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgpn]m"
FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]  # not EPS, which Pillow hands to Ghostscript
Image.MAX_IMAGE_PIXELS = None  # `opened` has a lower limit, and a clearer message
ONE_AT_A_TIME = Lock()


def opened(content: bytes, where: str) -> Image.Image:
    """Only the header is read so far."""
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MOST_PIXELS:
        raise UserError(f"{where} is {image.width} x {image.height}; the limit is {MOST_PIXELS // 10**6} megapixels")
    return image


def turn(image: Image.Image) -> "Lock | nullcontext[None]":
    """Threads decode small images together and large ones in turn, which bounds the memory."""
    return ONE_AT_A_TIME if image.width * image.height > 4_000_000 else nullcontext()


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright, 8 bits, and on white where it is transparent."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        tops = (65535,) if ";16" in image.mode else (1, 255, 65535, values.max())
        white = next(top for top in tops if values.max() <= top)
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def as_ids(mask: Image.Image, where: str) -> np.ndarray:
    """Grey levels and palette indices are ids as they stand. Otherwise each colour is one object."""
    if mask.format in ("JPEG", "MPO"):
        raise UserError(f"the mask {where} is a JPEG, which blurs its ids; save the masks as PNG")
    ImageOps.exif_transpose(mask, in_place=True)
    values = np.asarray(mask)
    if mask.mode == "P":  # an optimiser may have moved black away from index 0
        black = np.flatnonzero(~np.reshape(mask.getpalette() or [], (-1, 3)).any(axis=1))
        if 0 in black or not np.isin(values, black).any():
            return small_ids(values, where)
    elif values.ndim == 2:
        return small_ids(values, where)
    rgba = np.array(mask.convert("RGBA"))
    rgba[rgba[..., 3] == 0] = 0
    grey = (rgba[..., :2] == rgba[..., 1:3]).all()
    colours = rgba[..., 0] if grey else rgba.view("<u4")[..., 0] & 0xFFFFFF
    if not grey and colours.all():  # with no black, the background is the border's commonest colour
        border, counts = np.unique(np.r_[colours[[0, -1]].ravel(), colours[:, [0, -1]].ravel()], return_counts=True)
        colours = np.where(colours == border[counts.argmax()], 0, colours)
    return small_ids(colours, where)


def small_ids(values: np.ndarray, where: str) -> np.ndarray:
    """Ids that fit a byte. 0 stays the background."""
    distinct = np.unique(values)
    objects = distinct[distinct != 0]
    if len(objects) > MOST_OBJECTS:
        raise UserError(
            f"the mask {where} has {len(objects):,} values or colours, and the limit is {MOST_OBJECTS} objects; "
            "it needs one flat value for each object, without soft edges"
        )
    if np.array_equal(objects.astype(np.uint8), objects):
        return values.astype(np.uint8)
    ids = np.zeros(values.shape, np.uint8)
    for number, value in enumerate(objects, 1):
        ids[values == value] = number
    return ids


def square(image: Image.Image, size: int, share: float, resample: Image.Resampling) -> np.ndarray:
    """The central square, of `share` times the shorter side, at `size` pixels."""
    side = int(share * min(image.size))
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return np.asarray(image.crop((left, top, left + side, top + side)).resize((size, size), resample))


def fit_image(image: Image.Image, size: int, share: float = 1) -> np.ndarray:
    return square(image, size, share, Image.Resampling.BILINEAR).transpose(2, 0, 1)


def fit_mask(ids: np.ndarray, size: int, share: float = 1) -> np.ndarray:
    return square(Image.fromarray(ids), size, share, Image.Resampling.NEAREST)


def resized(arrays: dict[str, np.ndarray], size: int) -> dict[str, np.ndarray]:
    """A block of square scenes at another size."""
    if arrays["images"].shape[-1] == size:
        return arrays
    return arrays | {
        "images": np.stack([fit_image(Image.fromarray(x.transpose(1, 2, 0)), size) for x in arrays["images"]]),
        "masks": np.stack([fit_mask(ids, size) for ids in arrays["masks"]]),
    }
