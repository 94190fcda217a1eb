import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import data
from support.datasets import generators


def piece(scenes, index, k):
    """The piece's pixels, cut to its bounding box, and that box's corner."""
    mask = np.asarray(scenes["masks"][index]) == k
    (top, left), (bottom, right) = np.argwhere(mask).min(axis=0), np.argwhere(mask).max(axis=0) + 1
    return (np.asarray(scenes["images"][index]) * mask)[:, top:bottom, left:right], (top, left)


def test_tetrominoes_have_three_whole_pieces_where_the_labels_say():
    scenes = generators.tetrominoes(np.random.default_rng(0), 500)
    assert all(((scenes["masks"] == k).sum(axis=(1, 2)) == 100).all() for k in (1, 2, 3))
    assert np.array_equal(scenes["images"].any(axis=1), scenes["masks"] > 0)
    assert (
        set(scenes["shape"][:, 1:].ravel()) == set(range(1, 20)) and len(np.unique(scenes["color"][:, 1], axis=0)) == 6
    )
    assert all(piece(scenes, i, 2)[1] == (scenes["x"][i, 2], scenes["y"][i, 2]) for i in range(500))


def test_every_real_piece_is_drawn_pixel_for_pixel(samples):
    real = data.load("tetrominoes", "all", samples / "tetrominoes")
    ours = generators.tetrominoes(np.random.default_rng(0), 2000)
    for index, k in np.ndindex(10, 3):
        shape, colour = (real.properties[name][index, k + 1].numpy() for name in ("shape", "color"))
        twin = np.flatnonzero((ours["shape"][:, 1] == shape) & (ours["color"][:, 1] == colour).all(axis=1))[0]
        assert np.array_equal(piece(vars(real), index, k + 1)[0], piece(ours, twin, 1)[0])


def test_sprites_have_the_areas_of_real_ones():
    scenes = generators.multi_dsprites(np.random.default_rng(0), 3000)
    alone = scenes["visibility"].sum(axis=1) == 2
    assert alone.mean() == pytest.approx(0.25, abs=0.03)
    area = (scenes["masks"] == 1).sum(axis=(1, 2)) / scenes["scale"][:, 1] ** 2
    assert [area[alone & (scenes["shape"][:, 1] == shape)].mean() for shape in (1, 2, 3)] == pytest.approx(
        [370, 288, 222], rel=0.04
    )
    painted = np.take_along_axis(scenes["color"][:50], scenes["masks"][:50].reshape(50, -1, 1), axis=1)
    np.testing.assert_allclose(scenes["images"][:50].reshape(50, 3, -1).transpose(0, 2, 1) / 255, painted, atol=1e-6)


def test_every_real_sprite_has_a_close_generated_twin(samples):
    y, x = np.mgrid[:64, :64]
    frames = [
        np.asarray(frame.convert("L")) > 127
        for frame in ImageSequence.Iterator(Image.open(samples / "multi_dsprites/dsprites.gif"))
    ]
    tiles = [
        tile
        for frame in frames[::8]
        for tile in frame.reshape(-1, 64, frame.shape[1] // 64, 64).swapaxes(1, 2).reshape(-1, 64, 64)
    ]
    scenes = generators.multi_dsprites(np.random.default_rng(0), 8000)

    def centred(mask):
        return np.roll(mask, (32 - round(y[mask].mean()), 32 - round(x[mask].mean())), (0, 1)).ravel()

    real = np.float32([centred(tile) for tile in tiles if tile.any()])
    ours = np.float32([centred(mask > 0) for mask in scenes["masks"][scenes["visibility"].sum(axis=1) == 2]])
    shared = real @ ours.T
    best = (shared / (real.sum(1)[:, None] + ours.sum(1) - shared)).max(axis=1)
    assert len(real) >= 40 and best.mean() > 0.92 and best.min() > 0.85


def test_textured_is_the_same_scene_at_any_size_and_colour_does_not_find_its_objects():
    small, large = (generators.textured(np.random.default_rng(0), 200, size) for size in (32, 96))
    assert (small["masks"] == large["masks"][:, 1::3, 1::3]).mean() > 0.9999
    assert np.array_equal([len(np.unique(mask)) for mask in small["masks"]], small["visibility"].sum(axis=1))
    # Even told each object's true mean colour, the nearest colour misplaces many of its pixels.
    right = []
    for image, mask in zip(small["images"].astype(float), small["masks"], strict=True):
        means = np.stack([image[:, mask == k].mean(axis=1) for k in range(mask.max() + 1)])
        right.append((np.square(image - means[:, :, None, None]).sum(axis=1).argmin(axis=0) == mask)[mask > 0].mean())
    assert np.mean(right) < 0.65


def test_splits_share_no_scene():
    splits = [data.load("tetrominoes", split) for split in ("train", "val", "test")]
    assert [len(scenes) for scenes in splits] == [60_000, 1000, 2000] and splits[0].source == "generated"
    assert len({image.tobytes() for scenes in splits for image in scenes.images.numpy()}) == 63_000
    assert splits[0].images.dtype == splits[0].masks.dtype == torch.uint8
