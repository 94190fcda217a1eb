"""Image files as people save them, read as they look in a viewer."""

import io
from collections.abc import Iterator
from contextlib import nullcontext
from threading import Lock

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from support import UserError

MOST_PIXELS = 80_000_000
OURS = "drawn by object-centric"  # in every picture that we write, so that none becomes training data
HEADER = 2000  # the mark is within so many bytes of a file's start
UNLABELLED = 255  # in a mask
SUFFIXES = "png|jpe?g|jfif|bmp|gif|tiff?|webp|p[bgpn]m"
FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]  # not EPS, which Pillow hands to Ghostscript
Image.MAX_IMAGE_PIXELS = None  # `opened` has a lower limit, and a clearer message
ONE_AT_A_TIME = Lock()


def opened(content: bytes, where: str) -> Image.Image:
    """Only the header is read so far."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        if not content or content.startswith((b"\x89PNG", b"\xff\xd8")):
            raise
        kind = "a kind of TIFF" if content.startswith((b"II", b"MM")) else "in a format"
        raise UserError(f"{where} is {kind} that is not read here; export it as PNG or JPEG") from None
    if image.width * image.height > MOST_PIXELS:
        raise UserError(f"{where} is {image.width} x {image.height}; the limit is {MOST_PIXELS // 10**6} megapixels")
    return image


def is_ours(content: bytes) -> bool:
    return OURS.encode() in content[:HEADER]


def turn(image: Image.Image) -> Lock | nullcontext[None]:
    """Threads decode small images together and large ones in turn, which bounds the memory."""
    return ONE_AT_A_TIME if image.width * image.height > 4_000_000 else nullcontext()


def in_bytes(values: np.ndarray) -> np.ndarray:
    """Pixels of any depth in 8 bits. A 16-bit file seldom says how many bits its camera had, so its values must."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "u" and not (values % 257).any():  # 8 bits, widened
        return (values // 257).clip(max=255).astype(np.uint8)
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    black, white = 0.0, 1.0 if high <= 1 else float(2 ** max(8, int(high).bit_length()) - 1)
    if low < high and (low < 0 or high - low < white / 8):  # signed, or a narrow band as from a thermal camera
        black, white = low, high
    return ((values - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)


def deep_colours(image: Image.Image) -> np.ndarray | None:
    """Of 16-bit colours Pillow keeps the high bytes. Told that the bytes are in the other order, it gives the low."""
    tiles, file = getattr(image, "tile", []), getattr(image, "fp", None)
    mode = tiles and (tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args and tiles[0].args[0])
    if mode not in ("RGB;16B", "RGB;16L", "RGB;16N") or not isinstance(file, io.BytesIO):
        return None
    other, again = "RGB;16L" if mode == "RGB;16B" else "RGB;16B", Image.open(io.BytesIO(file.getvalue()))
    again.seek(image.tell())
    again.tile = [t._replace(args=other if isinstance(t.args, str) else (other, *t.args[1:])) for t in tiles]
    return np.asarray(image, np.uint16) * 256 + np.asarray(again)


def as_rgb(image: Image.Image) -> Image.Image:
    """Upright, 8 bits, and on white where it is transparent."""
    if (deep := deep_colours(image)) is not None:
        image.paste(Image.fromarray(in_bytes(deep)))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        image = Image.fromarray(in_bytes(np.asarray(image)))
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def pages(image: Image.Image) -> Iterator[Image.Image]:
    """A TIFF may be a stack. Pages of another size are its thumbnails."""
    size = image.size
    return (page for page in ImageSequence.Iterator(image) if page.size == size) if is_stack(image) else iter([image])


def is_stack(image: Image.Image) -> bool:
    return image.format == "TIFF" and getattr(image, "n_frames", 1) > 1


def of_array(array: np.ndarray) -> list[Image.Image]:
    """The pictures in an array: one or a stack, grey or with the channels first or last. None, if it holds others."""
    if array.ndim in (3, 4) and array.shape[-1] not in (1, 3, 4) and array.shape[-3] in (1, 3, 4):
        array = np.moveaxis(array, -3, -1)
    if array.ndim < 3 or array.shape[-1] not in (1, 3, 4):
        array = array[..., None]
    if array.ndim not in (3, 4) or min(array.shape[-3:-1]) < 8 or array.dtype.kind not in "buif":
        return []
    return [Image.fromarray(in_bytes(page).squeeze()) for page in array.reshape(-1, *array.shape[-3:])]


def square(image: Image.Image, size: int, share: float, resample: Image.Resampling) -> np.ndarray:
    """The central square, of `share` times the shorter side, at `size` pixels."""
    side = int(share * min(image.size))
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return np.asarray(image.crop((left, top, left + side, top + side)).resize((size, size), resample))


def fit_image(image: Image.Image, size: int, share: float = 1) -> np.ndarray:
    return square(image, size, share, Image.Resampling.BILINEAR).transpose(2, 0, 1)


def fit_mask(ids: np.ndarray, size: int, share: float = 1) -> np.ndarray:
    """Each cell of the central square takes the id at its centre."""
    return square(Image.fromarray(ids), size, share, Image.Resampling.NEAREST)


def fit_mask_by_corners(ids: np.ndarray, size: int) -> np.ndarray:
    """Each cell takes the id at its corner, as L2C's code has it for PTR and MultiShapeNet."""
    ids = fit_mask(ids, side := min(ids.shape))
    return ids[np.ix_(*[np.arange(size) * side // size] * 2)]


def resized(arrays: dict[str, np.ndarray], size: int) -> dict[str, np.ndarray]:
    """A block of square scenes at another size."""
    if arrays["images"].shape[-1] == size:
        return arrays
    return arrays | {
        "images": np.stack([fit_image(Image.fromarray(x.transpose(1, 2, 0)), size) for x in arrays["images"]]),
        "masks": np.stack([fit_mask(ids, size) for ids in arrays["masks"]]),
    }
