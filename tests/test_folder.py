"""People's own files read as they look."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import data
import disa
from fake_datasets import boxes, folder
from helpers import command, save
from support import UserError

RGB, IDS = boxes(32, 32, 200)
GREY = RGB[..., 0]
AS_GREY = np.stack([GREY] * 3, axis=-1)
TURNED = Image.Exif()
TURNED[0x0112] = 6  # "turn me a quarter clockwise"


def load(path, split="all"):
    return data.load("folder", split, path, size=32)


def paletted(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    return image


@pytest.mark.parametrize(
    "name, image, options, expected",
    [
        ("grey.png", GREY, {}, AS_GREY),
        ("sixteen.png", GREY.astype(np.uint16) * 257, {}, AS_GREY),
        ("sixteen.tif", GREY.astype(np.uint16) * 257, {}, AS_GREY),
        ("float.tiff", np.float32(GREY / 255), {}, AS_GREY),
        ("clear.png", np.dstack([RGB, np.uint8(255) * (IDS > 0)]), {}, np.where(IDS[..., None], RGB, 255)),
        ("palette.gif", paletted(IDS, [[200, 90, 90], [250, 0, 0], [0, 0, 250]]), {}, RGB),
        (
            "palette.png",
            paletted(IDS, [[0, 0, 0], [250, 0, 0], [0, 0, 250]]),
            {"transparency": 0},
            np.where(IDS[..., None], RGB, 255),
        ),
        ("print.jpg", Image.fromarray(RGB).convert("CMYK"), {"quality": 100, "subsampling": 0}, RGB),
        ("Holiday é/IMG 1.JPG", np.rot90(RGB).copy(), {"quality": 100, "subsampling": 0, "exif": TURNED}, RGB),
        ("wide.webp", boxes(32, 64, 200)[0], {"lossless": True}, RGB),
        ("png named.jpg", RGB, {"format": "PNG"}, RGB),
    ],
)
def test_images(tmp_path, name, image, options, expected):
    save(image, tmp_path / name, **options)
    for stray in ".DS_Store", "._grey.png", "Thumbs.db", "notes.txt", "__MACOSX/a.png", ".ipynb_checkpoints/a.png":
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_bytes(b"stray")
    scenes = load(tmp_path)
    assert len(scenes) == 1 and scenes.masks is None and scenes.source == "own"
    np.testing.assert_allclose(scenes.images[0].permute(1, 2, 0).int(), expected, atol=2)


@pytest.mark.parametrize(
    "name, mask",
    [
        ("masks/a.png", IDS),
        ("a_mask.PNG", IDS * 127),
        ("masks/a_mask.png", IDS.astype(np.uint16) * 256),
        ("masks/a.png", paletted(IDS, [[9, 9, 9], [255, 0, 0], [255, 0, 0]])),
        ("masks/a.png", paletted((IDS + 1) % 3, [[255, 0, 0], [0, 0, 0], [0, 9, 0]])),
        ("masks/a.png", np.uint8([[0, 0, 0], [255, 0, 0], [0, 130, 0]])[IDS]),  # two colours of one brightness
        ("masks/a.png", np.uint8([[255, 255, 255], [255, 0, 0], [0, 0, 255]])[IDS]),
        ("masks/a.png", np.uint8([[7, 7, 200, 0], [255, 0, 0, 255], [0, 0, 255, 255]])[IDS]),
        ("masks/a.png", IDS.repeat(3, 0).repeat(3, 1)),
    ],
)
def test_masks(tmp_path, name, mask):
    save(RGB, tmp_path / "a.jpg")
    save(mask, tmp_path / name)
    (read,) = load(tmp_path).masks.numpy()
    assert (
        np.array_equal(read == 0, IDS == 0)
        and len(np.unique(read)) == len(set(zip(read.ravel(), IDS.ravel(), strict=True))) == 3
    )


def huge_png():
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda root: (root / "masks/003.png").unlink(), "003.png has no mask"),
        (lambda root: save(IDS, root / "masks/003.png"), "003.png and its image have different proportions"),
        (
            lambda root: save(np.arange(48 * 64).reshape(48, 64).astype(np.uint8), root / "masks/003.png"),
            "003.png has 255 values",
        ),
        (lambda root: save(boxes(48, 64)[1], root / "masks/003.png", format="JPEG"), "003.png is a JPEG"),
        (
            lambda root: (root / "images/003.png").write_bytes((root / "images/003.png").read_bytes()[:90]),
            "003.png is cut off",
        ),
        (lambda root: (root / "images/003.png").write_bytes(b""), "003.png is cut off"),
        (lambda root: (root / "images/003.png").write_bytes(huge_png()), "003.png is 20000 x 20000; the limit"),
        (lambda root: (root / "images/phone.HEIC").write_bytes(b""), "phone.HEIC .* export it"),
        (lambda root: np.save((root / "masks/003.png").rename(root / "masks/003.npy"), np.array([None])), "003.npy"),
    ],
)
def test_a_bad_file_is_named(tmp_path, spoil, cause):
    spoil(folder(tmp_path, 4))
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


def test_splits(tmp_path):
    def reds(path, split):
        return load(path, split).images[:, 0, 0, 0].tolist()

    folder(tmp_path / "flat", 20)
    assert [reds(tmp_path / "flat", split) for split in ("test", "val")] == [[1, 11], [2, 12]] and len(
        reds(tmp_path / "flat", "train")
    ) == 16
    for count, split in enumerate(("test", "valid", "train"), 1):
        folder(tmp_path / "named" / split, count)
    assert [len(load(tmp_path / "named", split).masks) for split in ("test", "val", "train")] == [1, 2, 3]


def test_masks_set_the_number_of_slots(tmp_path):
    save(RGB, tmp_path / "a.png")
    save(np.arange(32, dtype=np.uint8)[None].repeat(32, 0) // 3, tmp_path / "a_mask.png")
    assert disa.configure(dict(dataset="folder", data=str(tmp_path))).slots == 11


def test_a_run_inside_the_folder_is_not_data(tmp_path, monkeypatch):
    monkeypatch.chdir(folder(tmp_path))
    command("data.py", "--dataset", "folder", "--data", ".")
    command("disa.py", "--dataset", "folder", "--data", ".", "--preset", "quick", "--size", 16, "--steps", 1)
    assert len(list(tmp_path.glob("runs/**/*.png"))) == 4 and len(load(tmp_path)) == 3
