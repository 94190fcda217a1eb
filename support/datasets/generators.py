"""Scenes drawn on the spot: look-alikes of Tetrominoes and Multi-dSprites, and our own `textured`.

Each generator takes a random stream, a count and a size, and returns arrays by name: `images`
(n, 3, H, W), `masks` (n, H, W), and properties (n, entities, ...) whose row 0 is the background.
Whole blocks of scenes are drawn at once, so no Python loop runs for each scene.
"""

import numpy as np
from numpy.random import Generator

from support.datasets.cache import Arrays

# The 19 pieces in the order of the official `shape` ids, 1 to 19; "/" ends a row of tiles.
PIECES = """#### #/#/#/# ###/#.. #../### ..#/### ###/..# ##/.#/.# .#/.#/## ##/#./#. #./#./##
            ##./.## .##/##. .#/##/#. #./##/.# .#./### ###/.#. .#/##/.# #./##/#. ##/##""".split()
# The brightness of every tile in the official file.
TILE = np.array([[191, 255, 255, 255, 223], *[[127, 159, 159, 159, 191]] * 3, [95, 63, 63, 63, 127]], np.uint8)


def with_background(values: np.ndarray) -> np.ndarray:
    """Put a row of zeros before the objects' properties, so that row k belongs to mask id k."""
    return np.concatenate([np.zeros_like(values[:, :1]), values], axis=1)


def tetrominoes(rng: Generator, n: int, size: int = 35) -> Arrays:
    """Three pieces on black, each placed uniformly where it overlaps no earlier one."""
    tiles = 5 * np.array([np.argwhere([[c == "#" for c in row] for row in p.split("/")]) for p in PIECES])
    shape, colour = np.zeros((n, 3), int), rng.integers(1, 7, size=(n, 3))
    corner = np.zeros((n, 3, 2), int)
    for k in range(3):
        redo = np.arange(n)
        while len(redo):  # the shape is drawn again too: some pairs of pieces leave no room for a given third
            shape[redo, k] = rng.integers(19, size=len(redo))
            corner[redo, k] = rng.integers(size - 4 - tiles.max(axis=1)[shape[redo, k]])
            placed = corner[redo, : k + 1, None] + tiles[shape[redo, : k + 1]]  # (redo, k + 1, 4, 2)
            apart = np.abs(placed[:, :k, :, None] - placed[:, k, None, None]).max(axis=-1)
            redo = redo[(apart < 5).any(axis=(1, 2, 3))]

    pixels = (corner[:, :, None] + tiles[shape])[:, :, :, None] + np.argwhere(TILE)  # (n, 3, 4, 25, 2)
    at = np.arange(n)[:, None, None, None], pixels[..., 0], pixels[..., 1]
    rgb = (colour[..., None] >> np.arange(3) & 1).astype(np.uint8)  # (n, 3, 3): each bit a channel
    images, masks = np.zeros((n, size, size, 3), np.uint8), np.zeros((n, size, size), np.uint8)
    images[at] = TILE.reshape(25, 1) * rgb[:, :, None, None]
    masks[at] = np.arange(1, 4)[:, None, None]
    # As in the official file, x is the ROW of the piece's top-left corner.
    properties = {"shape": shape + 1, "color": rgb, "x": corner[..., 0], "y": corner[..., 1]}
    return {
        "images": images.transpose(0, 3, 1, 2),
        "masks": masks,
        "visibility": np.ones((n, 4), np.float32),
        **{name: with_background(values).astype(np.float32) for name, values in properties.items()},
    }


def turned(dx: np.ndarray, dy: np.ndarray, angle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return dx * np.cos(angle) + dy * np.sin(angle), dy * np.cos(angle) - dx * np.sin(angle)


def sprite(shape: int, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Whether (u, v), in pixels from its anchor, is inside an upright dSprite of scale 1."""
    if shape == 1:
        return np.maximum(np.abs(u), np.abs(v)) < 9.6
    if shape == 2:
        return (u / 13.3) ** 2 + (v / 6.9) ** 2 < 1
    u = np.abs(u)  # the heart: two round lobes on a wedge
    return ((u - 4.6) ** 2 + (v + 4.0) ** 2 < 4.95**2) | ((v > -4) & (u < 9.4) & (v < 9.0 - 1.1 * u))


def multi_dsprites(rng: Generator, n: int, size: int = 64) -> Arrays:
    """One to four flat sprites on a flat background, on the grid of factors that dSprites has."""
    visible = np.arange(4) < rng.integers(1, 5, size=(n, 1))  # (n, 4)
    shape = rng.integers(1, 4, size=(n, 4))
    scale = (0.5 + 0.1 * rng.integers(6, size=(n, 4))).astype(np.float32)
    angle = (2 * np.pi / 39 * rng.integers(40, size=(n, 4))).astype(np.float32)
    x, y = (rng.integers(32, size=(2, n, 4)) / 31).astype(np.float32)
    colour = rng.integers(256, size=(n, 5, 3), dtype=np.uint8)

    masks = np.zeros((n, size, size), np.uint8)
    window = np.arange(-14, 16)  # no sprite reaches further from its anchor
    for k in range(4):  # later sprites cover earlier ones
        for kind in (1, 2, 3):
            chosen = np.flatnonzero(visible[:, k] & (shape[:, k] == kind))
            cx, cy = 15.5 + 32 * x[chosen, k, None, None], 15.5 + 32 * y[chosen, k, None, None]
            dx, dy = (window - cx % 1).astype(np.float32), (window[:, None] - cy % 1).astype(np.float32)
            u, v = turned(dx, dy, angle[chosen, k, None, None]) / scale[chosen, k, None, None]
            i, row, column = np.nonzero(sprite(kind, u, v))
            masks[chosen[i], cy[i, 0, 0].astype(int) + window[row], cx[i, 0, 0].astype(int) + window[column]] = k + 1

    images = colour.reshape(-1, 3).T.take(masks + 5 * np.arange(n)[:, None, None], axis=1).transpose(1, 0, 2, 3)
    properties = {"shape": shape, "scale": scale, "orientation": angle, "x": x, "y": y}
    visibility = np.concatenate([np.ones((n, 1)), visible], axis=1).astype(np.float32)
    return {
        "images": images,
        "masks": masks,
        "visibility": visibility,
        "color": (colour / 255 * visibility[..., None]).astype(np.float32),
        **{name: with_background(values * visible).astype(np.float32) for name, values in properties.items()},
    }


MATERIALS = 24


def textured(rng: Generator, n: int, size: int = 32) -> Arrays:
    """Two to four shaded discs, squares and triangles on striped background.

    An object has two parts, of materials m and m + 1, and the background uses the same 24 materials.
    So grouping by colour cuts objects in two, and a model has to learn which parts belong together.
    Lengths are in 32nds of the image: every size shows the same scenes.
    """

    def uniform(source: Generator, low: float, high: float, *shape: int) -> np.ndarray:
        return source.uniform(low, high, shape).astype(np.float32)

    fixed = np.random.default_rng(0)  # the materials are the same in every scene
    base, swing = uniform(fixed, 0.15, 0.85, 3, MATERIALS), uniform(fixed, -0.2, 0.2, 3, MATERIALS)
    direction, frequency = uniform(fixed, 0, np.pi, MATERIALS), uniform(fixed, 0.8, 1.8, MATERIALS)

    visible = np.arange(4) < rng.integers(2, 5, size=(n, 1))  # (n, 4)
    shape, material = rng.integers(1, 4, size=(n, 4)), rng.integers(MATERIALS, size=(n, 5))
    radius, angle = uniform(rng, 4, 6.5, n, 4), uniform(rng, 0, 2 * np.pi, n, 4)
    centre = uniform(rng, 5.5, 26.5, n, 5, 2)  # row 0 only shifts the background's stripes
    for k in (2, 3, 4):  # centres stay 9 apart: objects overlap, but none hides another
        redo = np.arange(n)
        while len(redo := redo[(np.linalg.norm(centre[redo, 1:k] - centre[redo, k, None], axis=-1) < 9).any(axis=1)]):
            centre[redo, k] = uniform(rng, 5.5, 26.5, len(redo), 2)

    # Decide for each pixel its owner, its material and its light; then paint all at once.
    line = (np.arange(size, dtype=np.float32) + 0.5) * 32 / size
    masks, cap = np.zeros((n, size, size), np.uint8), np.zeros((n, size, size), bool)
    light = np.full((n, size, size), 0.8, np.float32)
    for k in range(4):
        cx, cy, turn, r = (a[:, None, None] for a in (*centre[:, k + 1].T, angle[:, k], radius[:, k]))
        u, v = turned((line - cx) / r, (line[:, None] - cy) / r, turn)
        disc, square = np.sqrt(u * u + v * v), 1.15 * np.maximum(np.abs(u), np.abs(v))
        triangle = 1.4 * np.maximum(-u, 0.5 * u + 0.87 * np.abs(v))
        distance = np.choose(shape[:, k, None, None] - 1, [disc, square, triangle])  # 1 on the outline
        inside = (distance < 1) & visible[:, k, None, None]
        masks[inside], cap[inside], light[inside] = k + 1, u[inside] > 0.2, 1.15 - 0.35 * distance[inside] ** 2
    owner = masks + 5 * np.arange(n)[:, None, None]
    m = (material.take(owner) + cap) % MATERIALS
    dx, dy = line - centre[..., 0].take(owner), line[:, None] - centre[..., 1].take(owner)
    along = dx * np.cos(direction)[m] + dy * np.sin(direction)[m]
    colours = (base.take(m, axis=1) + swing.take(m, axis=1) * np.sin(frequency[m] * along)) * light
    visibility = np.concatenate([np.ones((n, 1)), visible], axis=1).astype(np.float32)
    return {
        "images": (colours.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 0, 2, 3),
        "masks": masks,
        "visibility": visibility,
        "shape": with_background(shape * visible),
        "material": material * visibility.astype(int),
        "position": with_background(centre[:, 1:] / 16 - 1) * visibility[..., None],
        "scale": with_background(radius / 16 * visible),
    }
