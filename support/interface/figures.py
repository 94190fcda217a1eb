"""Pictures and curves, drawn with Pillow. A tile is a tensor (H, W, 3) in [0, 1]."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from support.datasets.images import OURS
from support.files import atomic

# Paul Tol's colours, which most colour-blind readers can tell apart, after a dark grey.
COLOURS = "333333 ee7733 0077bb 009988 ee3377 ddcc77 33bbee aa4499 cc3311 bbbbbb 117733 332288 999933 882255 ffaabb"
PALETTE = torch.tensor([list(bytes.fromhex(colour)) for colour in COLOURS.split()]) / 255
CELL, GAP, LINE = 105, 4, 18


def coloured(ids: Tensor) -> Tensor:
    ids = ids.cpu().long()
    return PALETTE[torch.where(ids > 0, (ids - 1) % (len(PALETTE) - 1) + 1, 0)]


def cut_out(texture: Tensor, mask: Tensor) -> Tensor:
    """What a slot holds, on white."""
    return torch.lerp(torch.ones_like(texture), texture, mask[..., None])


def picture(tile: Tensor) -> Image.Image:
    return Image.fromarray((tile.detach().float().cpu().nan_to_num().clamp(0, 1) * 255).round().byte().numpy())


def sheet(rows: Sequence[Sequence[Tensor]], titles: Sequence[str], names: Sequence[str] = ()) -> Image.Image:
    """A grid of tiles, with `titles` above its columns and `names` beside its rows."""
    font = ImageFont.load_default(13)
    side = len(rows[0][0])
    cell = side * max(1, round(CELL / side))
    left = GAP + max((int(font.getlength(name)) + GAP for name in names), default=0)
    page = Image.new("RGB", (left + max(map(len, rows)) * (cell + GAP), LINE + len(rows) * (cell + GAP)), "#eeeeee")
    pen = ImageDraw.Draw(page)
    for column, title in enumerate(titles):
        pen.text((left + column * (cell + GAP) + cell / 2, LINE / 2), title, "black", font, "mm")
    for row, name in enumerate(names):
        pen.text((GAP, LINE + row * (cell + GAP) + cell / 2), name, "black", font, "lm")
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            corner = left + column * (cell + GAP), LINE + row * (cell + GAP)
            page.paste(picture(tile).resize((cell, cell), Image.Resampling.NEAREST), corner)
    return page


def tiles(**images: Tensor) -> dict[str, Tensor]:
    """Titled batches of images (B, 3, H, W), as tiles."""
    return {title: batch.permute(0, 2, 3, 1) for title, batch in images.items()}


def by_column(columns: dict[str, Tensor]) -> Image.Image:
    """A sheet with a row for each image, from titled batches of tiles (B, H, W, 3)."""
    return sheet(list(zip(*columns.values(), strict=True)), list(columns))


def slot_columns(textures: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """Which slot wins each pixel, and then each slot's cut-out. Masks are (B, K, H, W)."""
    parts = cut_out(textures, masks).unbind(dim=1)
    return {"masks": coloured(masks.argmax(dim=1) + 1)} | {f"slot {k}": part for k, part in enumerate(parts)}


def curves(log: Sequence[dict[str, float]]) -> Image.Image:
    """One panel for each column of the log, against the step. Wide positive ranges get a log scale."""
    names = [name for name in dict.fromkeys(key for row in log for key in row) if name not in ("step", "seconds")]
    width, height, font = 320, 180, ImageFont.load_default(12)
    page = Image.new("RGB", (3 * width, height * max(1, math.ceil(len(names) / 3))), "white")
    pen = ImageDraw.Draw(page)
    for index, name in enumerate(names):
        points = [(row["step"], row[name]) for row in log if name in row]
        low, high = min(value for _, value in points), max(value for _, value in points)
        logarithmic = low > 0 and high > 20 * low and not name.startswith("val_")
        warp = math.log if logarithmic else float
        left, top = index % 3 * width + 58, index // 3 * height + 24
        right, bottom = left + width - 70, top + height - 46
        pen.rectangle((left, top, right, bottom), outline="#bbbbbb")
        pace, scale = (right - left) / log[-1]["step"], (bottom - top) / (warp(high) - warp(low) or 1)
        line = [(left + pace * x, bottom - scale * (warp(y) - warp(low))) for x, y in points]
        pen.line(line, "#0077bb", 2)
        pen.circle(line[-1], 2, "#0077bb")
        pen.text((left, top - 4), f"{name}: {points[-1][1]:.4g}" + " (log scale)" * logarithmic, "black", font, "lb")
        pen.text((left - 4, top), f"{high:.3g}", "black", font, "rt")
        pen.text((left - 4, bottom), f"{low:.3g}", "black", font, "rb")
        pen.text((right, bottom + 4), f"step {log[-1]['step']:,.0f}", "black", font, "rt")
    return page


def save_loop(pages: Sequence[Image.Image], path: Path) -> None:
    """A GIF that runs forwards and back."""
    pages = [page.quantize(method=Image.Quantize.FASTOCTREE) for page in pages]  # once each, and the quick way
    with atomic(path) as file:
        pages[0].save(
            file, "GIF", save_all=True, append_images=[*pages[1:], *pages[::-1]], duration=80, loop=0, comment=OURS
        )


def save(page: Image.Image, *paths: Path) -> None:
    (about := PngInfo()).add_text("Software", OURS)
    # Packing harder would be most of the time of `segment`.
    page.save(encoded := io.BytesIO(), "PNG", compress_level=1, pnginfo=about, icc_profile=None)
    for path in paths:
        with atomic(path) as file:
            file.write(encoded.getbuffer())
