import dataclasses
import gzip
import json
import random
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import data
import fake_datasets as fake
from helpers import command, finished, start
from support import UserError
from test_runs import TINY


def assert_boxes(scenes, side=1.0):
    """The masks show the fake scenes' two boxes, in a central crop of `side` times the height, as do the images."""
    areas = F.one_hot(scenes.masks.long()).float().mean(dim=(1, 2))
    torch.testing.assert_close(areas[:, 1:], torch.full((len(scenes), 2), 0.125 / side), atol=0.01, rtol=0)
    assert (
        (scenes.images[:, 0][scenes.masks == 1] > 200).float().mean()
        > 0.9
        < (scenes.images[:, 2][scenes.masks == 2] > 200).float().mean()
    )


def numbers(scenes):
    return scenes.images[:, 0, 0, 0].tolist()


def packed(folder, path, seed=0):
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    random.Random(seed).shuffle(files)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        for file in files:
            tar.add(file, file.relative_to(folder))
    return path


# Real files


@pytest.mark.parametrize(
    "name, folder, axis", [("tetrominoes", "tetrominoes", 1), ("multi-dsprites", "multi_dsprites", 3)]
)
@pytest.mark.parametrize("gunzipped", [False, True])
def test_records_read_as_tensorflow_reads_them(samples, tmp_path, name, folder, axis, gunzipped):
    path, expected = samples / folder, dict(np.load(samples / folder / "expected.npz"))
    if gunzipped:
        (tmp_path / "plain").write_bytes(gzip.decompress(next(path.glob("*.tfrecords")).read_bytes()))
    scenes = data.load(name, "all", tmp_path / "plain" if gunzipped else path)
    assert np.array_equal(scenes.images.permute(0, 2, 3, 1), expected.pop("image"))
    assert np.array_equal(scenes.masks, expected.pop("mask")[..., 0].argmax(axis))
    assert scenes.properties.keys() == expected.keys() and all(
        np.array_equal(scenes.properties[k], v) for k, v in expected.items()
    )


def test_clevr6_keeps_six_objects_and_drops_seven(samples, monkeypatch):
    monkeypatch.setitem(
        data.DATASETS,
        "clevr6",
        dataclasses.replace(data.DATASETS["clevr6"], splits={"train": range(2), "test": range(2, 3)}),
    )
    scenes, expected = data.load("clevr6", "all", samples / "clevr"), np.load(samples / "clevr/expected.npz")
    assert (scenes.properties["visibility"].sum(dim=1) - 1).tolist() == [6, 3]
    assert (
        len(data.load("clevr6", "train", samples / "clevr")) == len(data.load("clevr6", "test", samples / "clevr")) == 1
    )
    assert all(
        np.array_equal(scenes.properties[name], expected[name][1:]) for name in ("color", "material", "shape", "size")
    )
    image = F.interpolate(
        torch.from_numpy(expected["image"][1:, 29:221, 64:256]).permute(0, 3, 1, 2) / 255, 128, mode="bilinear"
    )
    planes = F.interpolate(torch.from_numpy(expected["mask"][1:, :, 29:221, 64:256, 0]) / 255, 128, mode="bilinear")
    assert (scenes.images / 255 - image).abs().max() < 0.501 / 255 and torch.equal(
        scenes.masks.long(), planes.argmax(dim=1)
    )


def test_a_real_ptr_scene(samples):
    scenes = data.load("ptr", "all", samples / "ptr", size=600)
    assert np.array_equal(scenes.masks[0], np.asarray(Image.open(samples / "ptr/expected_ids.png"))[:, 100:700])
    assert np.array_equal(
        scenes.images[0].permute(1, 2, 0),
        np.asarray(Image.open(samples / "ptr/images/PTR_new_000000.png"))[:, 100:700, :3],
    )


def test_real_super_clevr_scenes(samples):
    scenes, labels = (
        data.load("super-clevr", "all", samples / "superclevr"),
        json.loads((samples / "superclevr/superCLEVR_new_000000.json").read_text()),
    )
    assert (
        len(scenes) == 2
        and scenes.masks is None
        and scenes.properties["visibility"][0].sum() == len(labels["objects"]) + 1
    )
    assert scenes.properties["pixel_coords"][0, 1, :2].tolist() == [338, 226]


def test_real_clevrtex_renders_and_scenes(samples, tmp_path):
    render = Image.open(shutil.copy(samples / "clevrtex/render_1.png", tmp_path / "CLEVRTEX_full_000000.png"))
    expected = render.convert("RGB").crop((64, 24, 256, 216)).resize((128, 128), Image.Resampling.BILINEAR)
    assert np.array_equal(data.load("clevrtex", "all", tmp_path).images[0].permute(1, 2, 0), expected)
    file = samples / "clevrtex/scenes_128px.npz"
    scenes, arrays = data.load("folder", "all", file), np.load(file)
    assert {
        (i.numpy().tobytes(), m.numpy().tobytes())
        for i, m in zip(scenes.images.permute(0, 2, 3, 1), scenes.masks, strict=True)
    } == {(i.tobytes(), m.tobytes()) for i, m in zip(arrays["image"], arrays["mask"], strict=True)}


def test_real_bdd100k_labels(samples, tmp_path):
    with pytest.raises(UserError, match="--dataset folder"):
        data.load("bdd100k", "all", samples / "bdd100k")  # its labels are for other photos
    frames = json.loads((samples / "bdd100k/tag_gts.json").read_text())
    frames[0]["attributes"]["weather"] = "clear"
    fake.write_json(tmp_path / "labels.json", frames)
    for frame in frames:
        shutil.copy(samples / "bdd100k/0ace96c3-48481887.jpg", tmp_path / frame["name"])
    assert (
        len(data.load("bdd100k", "all", tmp_path))
        == sum((f["attributes"]["weather"], f["attributes"]["timeofday"]) == ("clear", "daytime") for f in frames)
        < len(frames)
    )


# Files built from the formats' descriptions


@pytest.mark.parametrize("name", fake.BUILDERS)
def test_both_scripts_step_and_score_on(name, tmp_path):
    path = fake.BUILDERS[name](tmp_path / "data")
    for script, tiny in TINY.items():
        command(
            script,
            "--dataset",
            name,
            "--data",
            path,
            "--split",
            "all",
            "--preset",
            "quick",
            *tiny.split(),
            "--steps",
            1,
            "--batch-size",
            2,
            "--out",
            tmp_path / script,
        )
        results = json.loads((tmp_path / script / "results.json").read_text())
        assert (results["dataset"], results["step"]) == (name, 1) and 0 < results["mse"] < 10
        assert (results["fg_ari"] is None) == (name == "bdd100k")


@pytest.fixture
def small_clevrtex(monkeypatch):
    monkeypatch.setitem(data.DATASETS, "clevrtex", data.clevrtex_variant("full", 10, ""))


def test_the_official_splits_of_clevrtex():
    assert data.DATASETS["clevrtex"].splits == {
        "test": range(5000),
        "val": range(5000, 10_000),
        "train": range(10_000, 50_000),
        "l2c-train": range(40_000),
        "l2c-val": range(40_000, 45_000),
    }


@pytest.mark.parametrize("form", ["folder", "tar.gz", "tar", "zip", "parts", "parts beside their contents"])
def test_clevrtex_in_any_packaging(tmp_path, small_clevrtex, form):
    path = fake.clevrtex(tmp_path / "all", range(10))
    if form == "zip":
        path = shutil.make_archive(tmp_path / "x", "zip", path)
    elif form.startswith("tar"):
        path = packed(path, tmp_path / f"x.{form}")
    elif form.startswith("parts"):
        (path := path if "beside" in form else tmp_path / "parts").mkdir(exist_ok=True)
        for part in 0, 1:
            packed(
                fake.clevrtex(tmp_path / str(part), range(part, 10, 2)), path / f"clevrtex_full_part{part + 1}.tar.gz"
            )
    splits = [data.load("clevrtex", split, path) for split in ("test", "val", "train")]
    assert [numbers(scenes) for scenes in splits] == [[0], [1], [*range(2, 10)]]
    assert_boxes(splits[2], 0.8)
    labels = splits[0].properties
    assert (
        labels["material"][0, :3].tolist() == [59, 14, 14]
        and labels["position"][0, :4, 0].tolist() == [0, 1, 2, 0]
        and "color" not in labels
    )


def test_a_missing_file_never_shifts_a_split(tmp_path, small_clevrtex):
    (fake.clevrtex(tmp_path, range(10)) / "clevrtex_full/0/CLEVRTEX_full_000007.png").unlink()
    assert numbers(data.load("clevrtex", "val", tmp_path)) == [1]
    with pytest.raises(UserError, match="lacks 1 of the 8 scenes .* number 7"):
        data.load("clevrtex", "train", tmp_path)


@pytest.mark.parametrize("name, label", [("clevrtex", "*3_flat.png"), ("ptr", "*train_000003.json")])
def test_a_broken_label_is_named_and_blocks_nothing(tmp_path, capsys, name, label):
    (file := next(fake.BUILDERS[name](tmp_path).rglob(label))).write_text("{")
    scenes = data.load(name, "train" if name == "ptr" else "all", tmp_path)
    assert numbers(scenes.only((scenes.masks == 255).all(dim=(1, 2)))) == [3] and file.name in capsys.readouterr().err


def test_msn_and_ptr_take_the_id_at_the_corner_of_each_cell(tmp_path):
    for name, height, width in ("msn", 240, 320), ("ptr", 600, 800):
        square = torch.from_numpy(fake.boxes(height, width)[1][:, (width - height) // 2 :][:, :height])
        read = data.load(name, "val", fake.BUILDERS[name](tmp_path / name), size=33).masks
        corners, centres = (F.interpolate(square[None, None], 33, mode=m)[0] for m in ("nearest", "nearest-exact"))
        assert torch.equal(read, corners) and not torch.equal(read, centres)


def test_too_few_records_for_a_split(records):
    with pytest.raises(UserError, match="lacks 59,976 of the 60,000 scenes .* --split all"):
        data.load("tetrominoes", "train", records)
    with pytest.raises(UserError, match="another dataset"):
        data.load("multi-dsprites", "all", records)


@pytest.mark.parametrize("suffix", ["tar.gz", "tar", "zip"])
def test_a_cut_off_archive_is_named_and_never_cached(tmp_path, suffix):
    folder, path = fake.clevrtex(tmp_path / "all"), tmp_path / f"x.{suffix}"
    shutil.make_archive(tmp_path / "x", "zip", folder) if suffix == "zip" else packed(folder, path)
    content = path.read_bytes()
    for end in [*range(0, len(content.rstrip(b"\0")) - 600, 1536), len(content.rstrip(b"\0")) - 3]:
        path.write_bytes(content[:end])
        with pytest.raises(UserError, match=f"x.{suffix} is cut off"):
            data.load("clevrtex", "all", path)
    path.write_bytes(content)
    assert len(data.load("clevrtex", "all", path)) == 4


def test_msn_in_both_layouts(tmp_path):
    authors, theirs = packed(fake.msn(tmp_path / "a"), tmp_path / "msn.tar.gz"), fake.msn_of_l2c(tmp_path / "b")
    assert [numbers(data.load("msn", split, authors)) for split in ("train", "val", "test")] == [
        [0, 0, 10],
        [80_000 % 256],
        [90_000 % 256],
    ]
    assert [numbers(data.load("msn", split, theirs)) for split in ("train", "val")] == [[0, 1], [2]]
    assert data.load("msn", "val", authors).properties["shape"].tolist() == [[0, 3, 1, 0, 0]]
    assert_boxes(data.load("msn", "all", authors))
    assert_boxes(data.load("msn", "all", theirs))


@pytest.mark.parametrize("layout", ["{split}_{kind}", "{split}/{kind}"])
def test_ptr_in_both_layouts(tmp_path, layout):
    train, test = (data.load("ptr", split, fake.ptr(tmp_path, layout)) for split in ("train", "test"))
    assert (
        numbers(train) == [3, 70] and train.properties["shape"][0, :4].tolist() == [0, 3, 3, 0] and test.masks is None
    )
    assert_boxes(train)


def test_super_clevr_tints_the_ground_of_training_scenes(tmp_path):
    scenes = data.load("super-clevr", "all", packed(fake.superclevr(tmp_path / "a"), tmp_path / "x.tar"))
    assert_boxes(scenes)
    grounds = scenes.images[:, 1:, 0, 0].tolist()
    assert grounds[2] == [90, 90] and len(set(map(tuple, grounds))) == 3
    assert scenes.images[:, :, 20, 80].tolist() == [[250, 0, 0]] * 3


def test_bdd100k_keeps_clear_days(tmp_path):
    fake.bdd100k(tmp_path)
    assert numbers(data.load("bdd100k", "train", tmp_path)) == pytest.approx([0, 30], abs=3)
    assert numbers(data.load("bdd100k", "val", tmp_path)) == pytest.approx([50, 80], abs=3)


# The cache, batches and the command


def test_a_source_is_converted_again_only_when_it_changes(tmp_path, monkeypatch):
    def counting(paths, size, **options):
        calls.append(size)
        yield from dataset.read(paths, size, **options)

    calls, dataset = [], data.DATASETS["folder"]
    monkeypatch.setitem(data.DATASETS, "folder", dataclasses.replace(dataset, read=counting))
    fake.folder(tmp_path)
    assert (
        len(data.load("folder", "all", tmp_path)) == 3
        and len(data.load("folder", "val", tmp_path)) == 1
        and len(calls) == 1
    )
    assert len(data.load("folder", "all", fake.folder(tmp_path, 5))) == 5 and len(calls) == 2


def test_two_commands_that_start_together(tmp_path):
    fake.clevrtex(tmp_path / "data", range(60))
    pair = [
        start("data.py", "--dataset", "clevrtex", "--data", "data", "--split", "all", "--out", f"{i}.png", cwd=tmp_path)
        for i in (0, 1)
    ]
    for process in pair:
        assert "clevrtex (official), all: 60 scenes of 128 x 128, masks of up to 2 objects" in finished(process)
    assert (tmp_path / "0.png").read_bytes() == (tmp_path / "1.png").read_bytes()
    assert numbers(data.load("clevrtex", "all", tmp_path / "data")) == [*range(60)]


def test_resizing_invents_no_ids(records):
    native, large = data.load("tetrominoes", "all", records), data.load("tetrominoes", "all", records, size=105)
    assert torch.equal(large.masks, native.masks.repeat_interleave(3, 1).repeat_interleave(3, 2))
    assert torch.equal(large.images[..., 1::3, 1::3], native.images)


def test_batches_cover_each_epoch_once_and_depend_only_on_the_step():
    def batches(size):
        return data.Batches([torch.arange(12)], size, 0, SimpleNamespace(device=torch.device("cpu")))

    stream = batches(4)
    epochs = torch.cat([stream(step)[0] for step in range(1, 7)]).view(2, 12)
    assert (epochs.sort().values == torch.arange(12)).all() and not torch.equal(*epochs)
    assert torch.equal(batches(4)(5)[0], epochs[1, 4:8]) and len(batches(30)(2)[0]) == 30
