"""The shipped runs: they open, score what their results say, and their slots mean what the papers claim."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import data
import disa
import l2c
import metrics
from helpers import ROOT, command, save
from test_reading import tiles

SHIPPED = {"disa-tetrominoes": disa, "disa-multi-dsprites": disa, "l2c-textured": l2c}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def opened(name):
    model = SHIPPED[name].load(f"pretrained/{name}")
    return model.config, model, data.load(model.config.dataset, "test", source="generated")


def test_they_are_small_and_name_no_machine():
    files = [file for file in (ROOT / "pretrained").rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 10e6
    for name in SHIPPED:
        config = json.loads((ROOT / "pretrained" / name / "config.json").read_text())
        assert not any(os.path.isabs(value) for value in config.values() if isinstance(value, str))


@pytest.mark.parametrize("name", SHIPPED)
def test_they_score_what_their_results_say(name):
    c, model, scenes = opened(name)
    scores = metrics.score(model.read, scenes.first(96 if "sprites" in name else 256))
    results = json.loads((ROOT / "pretrained" / name / "results.json").read_text())
    for key in "fg_ari", "ari", "mbo":  # a part of the scenes, so within a few standard errors
        assert scores[key] == pytest.approx(results[key], abs={"disa-tetrominoes": 0.8, "l2c-textured": 4}.get(name, 9))


@pytest.mark.parametrize("name", ["disa-tetrominoes", "disa-multi-dsprites"])
def test_a_texture_swap_changes_the_colours_and_keeps_the_masks(name):
    c, model, scenes = opened(name)
    image, slots = scenes.images[:64] / 255, model.encode(scenes.images[:64])
    before = model.network.decode(slots)
    owners = F.one_hot(before.masks.argmax(dim=1), c.slots).mT.float()
    by_size = owners.sum(dim=2).argsort(dim=1, descending=True)
    rows, a, b = torch.arange(64), by_size[:, 1], by_size[:, 2]
    vectors = slots.vectors.clone()
    vectors[rows, a, : c.dim] = slots.vectors[rows, b, : c.dim]
    after = model.network.decode(slots._replace(vectors=vectors))
    assert torch.equal(after.masks, before.masks)

    def colour(pixels, slot):
        return (owners[rows, slot, :, None] * pixels).sum(dim=1) / owners[rows, slot].sum(dim=1, keepdim=True)

    own, lent, painted = colour(image.flatten(2).mT, a), colour(image.flatten(2).mT, b), colour(after.image, a)
    differ = (own - lent).norm(dim=1) > 0.3  # false, too, for scenes of one object
    assert differ.sum() > 20
    assert ((painted - lent).norm(dim=1) < 0.15)[differ].float().mean() > 0.9


def test_a_move_shifts_the_masks_centroid_by_that_much():
    c, model, scenes = opened("disa-tetrominoes")
    lone = scenes.images[:200] * (scenes.masks[:200, None] == 1)
    slots = model.encode(scenes.images[:200])
    pixels = torch.cartesian_prod(torch.arange(35.0), torch.arange(35.0)).flip(1)  # x, y
    rows, slot = (
        torch.arange(200),
        (model.network.decode(slots).masks * lone.any(dim=1).flatten(1)[:, None]).sum(2).argmax(1),
    )

    def mask_after(shift):
        position = slots.position.clone()
        position[rows, slot] += shift * 2 / 34
        return model.network.decode(slots._replace(position=position)).masks.argmax(dim=1) == slot[:, None]

    shift = torch.tensor([3.0, -2.0])
    target = lone.any(dim=1).bool().roll((-2, 3), dims=(1, 2))
    free = ~(target & (scenes.masks[:200] > 1)).flatten(1).any(1) & ~lone[..., :2, :].flatten(1).any(1).bool()
    free &= ~lone[..., -3:].flatten(1).any(1).bool()  # it meets neither another piece nor the border
    before, after = (mask.float() @ pixels / mask.sum(1, keepdim=True) for mask in map(mask_after, (0 * shift, shift)))
    assert free.sum() > 50 and ((after - before - shift).norm(dim=1) < 0.3)[free].float().mean() > 0.95


def test_probes_find_shape_and_colour_in_their_halves_and_nothing_in_shuffled_labels():
    c, model, scenes = opened("disa-tetrominoes")
    slots, labels = metrics.objects(model.read, scenes.first(600), one_to_one=False)
    probe = partial(metrics.probe, metrics.DISA_PROBE._replace(steps=600), train=1200)
    assert probe([slots[:, c.dim :]], labels["shape"])[0]["accuracy"] > 95
    assert probe([slots[:, : c.dim]], labels["color"] @ torch.tensor([1.0, 2, 4]))[0]["accuracy"] > 95
    (shuffled,) = probe([slots], labels["shape"][torch.randperm(len(slots))])
    assert shuffled["accuracy"] == pytest.approx(100 / 19, abs=3)


def test_dropping_an_l2c_slot_erases_its_object_and_spares_the_rest():
    c, model, scenes = opened("l2c-textured")
    slots, attention = model.encode(scenes.images[:16])
    by_size = attention.sum(dim=(2, 3)).argsort(dim=1, descending=True)
    kept = slots.take_along_dim(by_size[:, [0, *range(2, c.slots)], None], dim=1)
    change = (model.sample(kept) - model.sample(slots)).square().mean(dim=1)
    dropped = attention.argmax(dim=1) == by_size[:, 1, None, None]
    assert change[dropped].mean() > 5 * change[~dropped].mean()


@pytest.mark.parametrize("name", ["disa-tetrominoes", "l2c-textured"])
def test_a_loaded_model_takes_bytes_or_floats_of_any_size(name):
    c, model, scenes = opened(name)
    images, true = scenes.images[:16], scenes.masks[:16]

    def run(x):
        torch.manual_seed(0)
        return model(x)

    out = run(images)
    assert out.masks.shape == (16, c.slots, c.size, c.size) and out.slots.shape == (16, c.slots, 64)
    torch.testing.assert_close(run(images.double() / 255).slots, out.slots, atol=1e-3, rtol=0)
    large = run(images.repeat_interleave(3, 2).repeat_interleave(3, 3)).masks
    torch.testing.assert_close(large.sum(dim=1), torch.ones(16, 3 * c.size, 3 * c.size))
    small, large = (metrics.ari(true, m.argmax(dim=1), foreground=True) for m in (out.masks, large[..., 1::3, 1::3]))
    assert small.mean() > 0.7 and large.mean() > small.mean() - 0.15
    for wrong in images.float(), images / 127.5 - 1, images.long(), images[0], images.permute(0, 2, 3, 1):
        with pytest.raises(ValueError, match="expected"):
            model(wrong)


def test_the_notebook_runs():
    cells, names = json.loads((ROOT / "docs/tour.ipynb").read_text())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            assert cell["outputs"] == []
            exec("".join(cell["source"]).replace("steps=300", "steps=30"), names)
    assert metrics.ari(names["scenes"].masks[:4], names["ids"]).mean() > 0.95
    assert not torch.allclose(names["swapped"], names["images"] / 255, atol=0.5)
    assert names["mixture"].shape == (1, 3, 32, 32) and names["mine"].step == 30


def test_commands_find_them_from_any_folder_and_write_beside_the_user(tmp_path):
    before = sorted((ROOT / "pretrained").rglob("*"))
    command("disa.py", "edit", "pretrained/disa-tetrominoes", "--scenes", 0)
    command("l2c.py", "compose", "pretrained/l2c-textured")
    assert {path.name for path in tmp_path.glob("runs/*/*")} == {"edit.png", "edit.gif", "compose.png"}
    assert "--cooldown 24000 | 0 |" in command("metrics.py", "pretrained/l2c-textured")
    assert sorted((ROOT / "pretrained").rglob("*")) == before


def test_an_installed_package_runs_beside_the_users_own_data_folder(records, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*-info"))
    pip = "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"
    subprocess.run([sys.executable, *pip, "--target", tmp_path / "site", source], check=True)
    for own in "data/__init__.py", "metrics.py", "support/__init__.py":
        (tmp_path / own).parent.mkdir(exist_ok=True)
        (tmp_path / own).write_text("raise SystemExit('the wrong module')")
    scenes = data.load("tetrominoes", "all", records)
    save(scenes.images[0].permute(1, 2, 0).numpy(), tmp_path / "scene.png")

    def installed(*words):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, "-m", *words], env=env, check=True, capture_output=True, text=True
        ).stdout

    installed("disa", "segment", "pretrained/disa-tetrominoes", "scene.png")
    ids = torch.frombuffer(
        bytearray(Image.open("runs/pretrained-disa-tetrominoes/segments/scene-ids.png").tobytes()), dtype=torch.uint8
    )
    assert metrics.ari(scenes.masks[:1], ids.view(1, 35, 35)) > 0.95
    assert "compose.png" in installed("l2c", "compose", "pretrained/l2c-textured")
    assert "--codes" in installed("extras.slate", "--help")


def test_the_judge_draws_each_mixture_with_its_pull(tmp_path):
    command("l2c.py", "judge", "pretrained/l2c-textured", "--out", tmp_path)
    composite, noised, repair, pull = tiles(tmp_path / "judge.png", 96)[:, -4:].swapaxes(0, 1)
    scene = data.load("textured", "test").images[0].permute(1, 2, 0).numpy() / 255
    assert len(composite) == 4 and np.square(composite[0, ::3, ::3] - scene).mean() < 0.02
    assert np.square(repair - composite).mean() < 0.5 * np.square(noised - composite).mean()
    np.testing.assert_allclose(pull, np.clip(0.5 + 3 * (repair - composite), 0, 1), atol=0.02)
