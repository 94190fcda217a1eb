"""People's own files read as they look."""

import itertools
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import adjusted_rand_score

import data
import disa
from fake_datasets import boxes, folder
from helpers import coco_string, command, runs_of, save
from support import UserError

RGB, IDS = boxes(32, 32, 200)
GREY = RGB[..., 0]
AS_GREY = np.stack([GREY] * 3, axis=-1)
TURNED = Image.Exif()
TURNED[0x0112] = 6  # "turn me a quarter clockwise"


def load(path, split="all", **options):
    return data.load("folder", split, path, size=32, **options)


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
    assert_same_regions(load(tmp_path).masks[0].numpy(), IDS)


def one_scene(root, mask, name="masks/a.png", **options):
    """The mask as it is read, at its own size."""
    save(np.zeros((*np.shape(mask)[:2], 3), np.uint8) + np.uint8([9, 99, 9]), root / "a.png")
    if name.endswith(".npy"):
        np.save(root / name, mask)
    else:
        save(mask, root / name, **options)
    return data.load("folder", "all", root, size=np.shape(mask)[0]).masks[0].numpy()


def assert_same_regions(read, true):
    assert np.array_equal(read == 0, true == 0) and np.array_equal(read == 255, true == 255)
    assert len(np.unique(read)) == len(np.unique(true)) == len({*zip(read.ravel(), true.ravel(), strict=True)})


VOID = np.where(np.arange(32) < 3, np.uint8(255), IDS)
COLOURED = np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])[IDS]
MANY = np.arange(256, dtype=np.uint8).reshape(16, 16).clip(max=254).repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize(
    "name, mask, options, true",
    [
        ("a_mask.png", VOID, {}, VOID),
        ("a_mask.png", paletted(VOID, [[0, 0, 0], [128, 0, 0], [0, 128, 0], *[[224, 224, 192]] * 253]), {}, VOID),
        ("a_mask.npy", np.where(VOID == 255, -1, VOID.astype(int)), {}, VOID),
        ("a_mask.png", np.uint8(255) * (IDS > 0), {}, np.uint8(IDS > 0)),
        ("a_mask.png", Image.fromarray(IDS > 0), {}, np.uint8(IDS > 0)),
        ("a_mask.png", MANY, {}, MANY),
        ("a_mask.tif", MANY.astype(np.uint16) * 3, {}, MANY),
        ("trimaps/a.png", np.uint8([2, 1, 3])[IDS], {}, np.uint8([0, 1, 255])[IDS]),
        ("a_mask.png", paletted((IDS + 1) % 3, [[0, 0, 0], [255, 255, 255], [255, 0, 0]]), {}, IDS),
        ("a_mask.png", paletted((IDS + 1) % 3, [[0, 0, 0], [0, 99, 0], [255, 0, 0]]), {"transparency": 1}, IDS),
        ("a_mask.png", np.dstack([0 * RGB, np.uint8(255) * (IDS > 0)]), {}, np.uint8(IDS > 0)),
        ("a_mask.npy", COLOURED, {}, IDS),
        ("a_mask.npy", np.eye(3, dtype=np.float32)[IDS], {}, IDS),
    ],
)
def test_background_objects_and_unlabelled_pixels(tmp_path, name, mask, options, true):
    assert_same_regions(one_scene(tmp_path, mask, name, **options), true)


@pytest.mark.parametrize("colours", [[0, 255], [0, 120, 240], [[0, 0, 0], [255, 0, 0], [0, 0, 255]]])
@pytest.mark.parametrize("name", ["a_mask.png", "a_mask.jpg"])
def test_soft_edges_never_become_objects(tmp_path, colours, name):
    y, x = np.mgrid[:512, :512]
    fine = np.uint8(np.hypot(x - 150, y - 170) < 100) + np.uint8(len(colours) - 1) * (np.hypot(x - 370, y - 350) < 90)
    read = one_scene(tmp_path, Image.fromarray(np.uint8(colours)[fine]).resize((128, 128)), name)
    labelled, true = read < 255, fine[2::4, 2::4]
    assert labelled.mean() > 0.9 and len(np.unique(read[labelled])) == len(colours)
    assert adjusted_rand_score(true[labelled], read[labelled]) > 0.99 and read[0, 0] == 0


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, depth, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_images_keep_their_contrast(tmp_path, bits):
    deep = (RGB / 255 * (2**bits - 1)).round().astype(np.uint16)
    save(deep[..., 0], tmp_path / "grey/a.tif")
    (tmp_path / "a.png").write_bytes(png(32, 32, 16, b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)))
    for path, expected in ("grey", AS_GREY), ("a.png", RGB):
        np.testing.assert_allclose(load(tmp_path / path).images[0].permute(1, 2, 0).int(), expected, atol=1)


def photo(number):
    """Noise, as a photograph has, but with the scene's number in a corner."""
    image = np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)
    image[0, 0] = number
    return image


def lay_out(root, layout, count=3):
    """`layout` has a path for the image, then for its mask, then for wrong masks. Scene n has its mask moved by n."""
    for n in range(count):
        image, *masks = (root / path.format(n=n, name="xyz"[n % 3]) for path in layout.split())
        save(photo(n), image, format="PNG")
        for index, path in enumerate(masks):
            save(np.roll(IDS.clip(max=1 if index else 2), n, axis=1), path, format="PNG")
    return root


def assert_each_has_its_own_mask(scenes):
    assert sorted(scenes.images[:, 0, 0, 0].tolist()) == [0, 1, 2]
    for image, mask in zip(scenes.images, scenes.masks.numpy(), strict=True):
        assert_same_regions(mask, np.roll(IDS, int(image[0, 0, 0]), axis=1))


@pytest.mark.parametrize(
    "layout",
    [
        "JPEGImages/2007_{n}.jpg SegmentationObject/2007_{n}.png SegmentationClass/2007_{n}.png",
        "JPEGImages/480p/{name}/00000.jpg Annotations/480p/{name}/00000.png",
        "images/pug_{n}.jpg annotations/masks/pug_{n}.png",
        "PNGImages/FudanPed0000{n}.png PedMasks/FudanPed0000{n}_mask.png",
        "leftImg8bit/val/ulm/ulm_{n}_leftImg8bit.png gtFine/val/ulm/ulm_{n}_gtFine_instanceIds.png "
        "gtFine/val/ulm/ulm_{n}_gtFine_labelIds.png",
        "train/{name}.png trainannot/{name}.png",
        "images/0001TP_{n}.png labels/0001TP_{n}_P.png",
        "scene{n}/rgb.png scene{n}/segmentation.png scene{n}/depth.png",
        "img_{n}.png mask_{n}.png",
        "ISIC_Training_Input/ISIC_{n}.jpg ISIC_Training_GroundTruth/ISIC_{n}_segmentation.png",
        "imagesTr/case_{n}_0000.png labelsTr/case_{n}.png",
        "01/t00{n}.tif 01_GT/SEG/man_seg00{n}.tif",
        "Fotos_é/{name}.png GT/{name}.PNG",
    ],
)
def test_layouts(tmp_path, layout):
    assert_each_has_its_own_mask(load(lay_out(tmp_path / "set", layout)))
    assert_each_has_its_own_mask(load(shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")))


@pytest.mark.parametrize(
    "layout, named, choice",
    [
        ("a/{n}.png masks_new/{n}.png masks_old/{n}.png", "masks_new/0.png and masks_old/0.png", "masks_new/"),
        ("a/{n}.png masks/{n}.png old_masks/{n}.png", "masks/0.png and old_masks/0.png", "masks/"),
        ("Bilder/{n}.png Umrisse/{n}.png", "Umrisse/0.png may be an image, or the mask of Bilder/0.png", "Umrisse/"),
    ],
)
def test_two_readings_are_named_and_a_flag_settles_them(tmp_path, layout, named, choice):
    with pytest.raises(UserError, match=f"{named}.* --masks {choice}"):
        load(lay_out(tmp_path, layout))
    assert_each_has_its_own_mask(load(tmp_path, masks=choice))
    assert len(load(tmp_path, masks="none")) == 3 * len(layout.split())


def test_a_second_copy_of_the_images_does_not_part_them_from_their_masks(tmp_path):
    shutil.copytree(
        lay_out(tmp_path, "images/pug_{n}.png labels/all/pug_{n}.png") / "images", tmp_path / "labels/images"
    )
    assert_each_has_its_own_mask(load(tmp_path))


def test_masks_alone_are_not_taken_for_images(tmp_path):
    shutil.rmtree(lay_out(tmp_path, "JPEGImages/{n}.jpg Annotations/{n}.png") / "JPEGImages")
    with pytest.raises(UserError, match="masks without their images"):
        load(tmp_path)


def test_masks_may_lie_elsewhere(tmp_path):
    lay_out(tmp_path, "one/{n}.png two/{n}.png")
    assert_each_has_its_own_mask(load(tmp_path / "one", masks=str(tmp_path / "two")))


@pytest.mark.parametrize("layout", ["s{n}/images/s{n}.png s{n}/masks/{k}abc.png", "image_{n}.png mask_{n}_0{k}.png"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_file_for_each_object(tmp_path, layout, first):
    for n, k in itertools.product(range(3), range(first, 3)):
        image, mask = layout.format(n=n, k=k).split()
        save(photo(n), tmp_path / image)
        save(np.uint8(255) * (np.roll(IDS, n, axis=1) == k), tmp_path / mask)
    assert_each_has_its_own_mask(load(tmp_path))


@pytest.mark.parametrize("kind", ["one-hot", "planes", "column", "npy", "tiff"])
def test_stacks(tmp_path, kind):
    images, ids = np.stack([photo(n) for n in range(3)]), np.stack([np.roll(IDS, n, axis=1) for n in range(3)])
    if kind == "npy":
        np.save(tmp_path / "images.npy", images.transpose(0, 3, 1, 2) / 255)
        np.save(tmp_path / "masks.npy", ids)
    elif kind == "tiff":
        for name, (first, *rest) in ("cells.tif", images), ("cells_mask.tif", ids):
            save(first, tmp_path / name, save_all=True, append_images=[*map(Image.fromarray, rest)])
    else:
        hot = np.eye(3, dtype=np.uint8)[ids]
        masks = {"one-hot": hot, "planes": 255 * hot.transpose(0, 3, 1, 2), "column": ids[..., None]}[kind]
        np.savez(tmp_path / "set.npz", images=images, segmentations=masks)
    assert_each_has_its_own_mask(load(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_coco(tmp_path, encoding):
    save(RGB, tmp_path / "images/é.png")
    crowd = {"size": [32, 32], "counts": runs_of((VOID == 255).T.ravel())}
    outlines = [[16, 0, 24, 0, 24, 16, 16, 16]], {"counts": coco_string(runs_of((IDS == 2).T.ravel()))}, crowd
    labels = {
        "images": [{"id": 7, "file_name": "é.png", "height": 32, "width": 32}],
        "annotations": [{"image_id": 7, "segmentation": one, "iscrowd": int(one is crowd)} for one in outlines],
    }
    (tmp_path / "result.json").write_text(json.dumps(labels, ensure_ascii=False), encoding)
    assert_same_regions(load(tmp_path).masks[0].numpy(), VOID)


@pytest.mark.parametrize("drawn_on", ["stored", "upright"])
def test_a_mask_follows_its_turned_photo(tmp_path, drawn_on):
    image, ids = boxes(32, 64, 200)
    save(np.rot90(image).copy(), tmp_path / "a.jpg", exif=TURNED)
    save(np.rot90(ids).copy() if drawn_on == "stored" else ids, tmp_path / "a_mask.png")
    assert_same_regions(load(tmp_path).masks[0].numpy(), IDS)


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda path: path.unlink(), ""),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "003.png is cut off"),
        (lambda path: save(IDS, path), "003.png and its image have different proportions"),
        (lambda path: save(np.tile(photo(0), (3, 4, 1)), path), "003.png looks like a photograph"),
        (lambda path: np.save(path.rename(path.with_suffix(".npy")), np.array([None])), "003.npy"),
    ],
)
def test_a_bad_mask_costs_only_its_own_score_and_every_run_says_so(tmp_path, capsys, spoil, cause):
    spoil(folder(tmp_path, 4) / "masks/003.png")
    for _ in "converted", "cached":
        scenes, said = load(tmp_path), capsys.readouterr().err
        assert f"{tmp_path}: images 4, with masks 3" in said and cause in said
    assert scenes.images[(scenes.masks == 255).all(dim=(1, 2)), 0, 0, 0].tolist() == [3]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("003.png", png(32, 32, 8, bytes(97 * 32))[:50], "003.png is cut off"),
        ("003.png", b"", "003.png is cut off"),
        ("003.png", png(20_000, 20_000, 8, b""), "003.png is 20000 x 20000; the limit"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic", "phone.HEIC is in a format that is not read here; export it"),
    ],
)
def test_a_bad_image_is_named(tmp_path, name, content, cause):
    (folder(tmp_path, 4) / "images" / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


def test_an_unread_format_is_named(tmp_path):
    (tmp_path / "set.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(UserError, match="no images in a format that is read here: export .* set.h5"):
        load(tmp_path)


def numbers(path, split):
    return set(load(path, split).images[:, 0, 0, 0].tolist())


@pytest.mark.parametrize(
    "name, split",
    [("val2017", "val"), ("Validation_Set", "val"), ("testing", "test"), ("Held-Out", "test"), ("imagesTs", "test")],
)
def test_folders_that_are_named_as_held_out(tmp_path, name, split):
    for n in range(9):
        save(photo(n), tmp_path / (name if n < 3 else "contest") / f"{n}.png")
    assert numbers(tmp_path, split) == {0, 1, 2} and len(numbers(tmp_path, "train")) > 2


def test_an_image_keeps_its_split_as_others_come_and_go(tmp_path):
    lay_out(tmp_path, "p{n}.png", 100)
    before = [numbers(tmp_path, split) for split in ("test", "val", "train")]
    assert sum(map(len, before)) == 100 and 4 < len(before[0]) < 17 and 4 < len(before[1]) < 17
    save(photo(200), tmp_path / "a.png")
    (tmp_path / "p0.png").unlink()
    assert [numbers(tmp_path, split) - {200} for split in ("test", "val", "train")] == [b - {0} for b in before]


@pytest.mark.parametrize("clips", [1, 6])
def test_a_clip_stays_in_one_split_or_the_summary_says_that_it_does_not(tmp_path, capsys, clips):
    for clip, frame in itertools.product(range(clips), range(12)):
        image = photo(clip)
        image[5, frame] = 0
        save(image, tmp_path / f"clip{clip}/{frame:05d}.png")
    found = [numbers(tmp_path, split) for split in ("test", "val", "train")]
    assert sum(map(len, found)) == max(clips, 3) and ("not truly held out" in capsys.readouterr().err) == (clips == 1)


TRAIN = "disa.py --dataset folder --preset quick --size 16 --steps 1 --data".split()


def test_masks_set_the_number_of_slots_wherever_they_are(tmp_path, capsys):
    data_folder = lay_out(tmp_path / "set", "train/{n}.png")
    save(RGB, data_folder / "test/a.png")
    save(np.arange(32, dtype=np.uint8)[None].repeat(32, 0) // 3, data_folder / "test/a_mask.png")
    assert disa.configure(dict(dataset="folder", data=str(data_folder))).slots == 11
    command(*TRAIN, data_folder, "--slots", 4, "--out", tmp_path / "run")
    capsys.readouterr()
    command("disa.py", "eval", tmp_path / "run")
    assert "--slots 4 is too few" in capsys.readouterr().err


def test_our_own_pictures_are_not_data(tmp_path, monkeypatch):
    monkeypatch.chdir(folder(tmp_path))
    command("data.py", "--dataset", "folder", "--data", ".", "--out", "look.png")
    command(*TRAIN, ".", "--out", "run")
    command("disa.py", "edit", "run", "--scenes", 0, "--out", ".")
    for _ in range(2):
        command("disa.py", "segment", "run", ".", "--out", "found")
    assert len(list(tmp_path.glob("found/**/*.png"))) == 6 and len(load(tmp_path)) == 3
