"""What is done with a trained run: probes, edits, composition, segmenting, and tables."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import data
import disa
import metrics
from helpers import command, refusal, save, write_tetrominoes
from slot_attention import Drawing, Slots
from test_runs import both, flags

BRIEF = metrics.DISA_PROBE._replace(steps=200)


@pytest.fixture(scope="module")
def trained(records, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for script in "disa.py", "l2c.py":
        command(*flags(script, records, folder / script))
    return folder


def test_a_probe_finds_what_is_there_and_is_at_chance_on_shuffled_labels():
    torch.manual_seed(0)
    labels = torch.randint(4, (2000,))
    slots = F.one_hot(labels) + 0.1 * torch.randn(2000, 4)
    inputs = [slots, slots[torch.randperm(2000), :3]]  # trained as one batch, they must not help each other
    there, shuffled = metrics.probe(BRIEF, inputs, 3 * labels, 1000)
    assert there == {"accuracy": 100, "chance": 25} and shuffled["accuracy"] == pytest.approx(25, abs=5)
    there, shuffled = metrics.probe(BRIEF, inputs, slots[:, :3], 1000)
    assert there["r2"] > 0.98 and abs(shuffled["r2"]) < 0.05


def test_tiny_numbers_fool_a_probe_until_they_are_standardised():
    labels = torch.arange(2000) % 4
    slots = 1 + 1e-5 * F.one_hot(labels)
    raw, scaled = metrics.probe(BRIEF, [slots, metrics.standardised(slots, 1000)], labels, 1000)
    assert raw["accuracy"] <= 50 and scaled["accuracy"] == 100


@pytest.mark.parametrize(
    "one_to_one, merged, count", [(False, False, 72), (True, False, 72), (False, True, 72), (True, True, 48)]
)
def test_objects_get_the_slots_that_cover_them(records, one_to_one, merged, count):
    """Slot k is given object 3 - k and its shape. `merged` has just two slots: the ground, and all objects."""
    scenes = data.load("tetrominoes", "all", records)
    masks = F.one_hot(scenes.masks.long().clamp(max=1 if merged else 3)).movedim(-1, 1).flip(1).float()
    vectors = scenes.properties["shape"][:, : masks.shape[1], None].flip(1)
    slots, labels = metrics.objects(lambda _: metrics.Reading(masks, vectors, None), scenes, one_to_one=one_to_one)
    assert len(slots) == len(labels["shape"]) == count and (merged or torch.equal(slots[:, 0], labels["shape"]))


def test_probe_commands(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "DISA_PROBE", BRIEF._replace(steps=5))
    monkeypatch.setattr(metrics, "L2C_PROBE", BRIEF._replace(steps=5))
    assert "other scenes" in refusal("disa.py", "probe", trained / "disa.py")
    other = write_tetrominoes(tmp_path / "other", 5, seed=1)
    result = json.loads(command("disa.py", "probe", trained / "disa.py", "--data", other, "--split", "all", "--json"))
    assert (result["learned_from"], result["images"], len(result["probes"])) == (24, 5, 12)
    assert next(iter(result["probes"])) == "shape from the shape half, standardised"
    assert result["probes"]["color from the shape half"]["chance"] == pytest.approx(100 / 6)
    assert json.loads(command("l2c.py", "probe", trained / "l2c.py", "--json"))["probes"].keys() == {
        "shape",
        "position",
    }


def test_edits_touch_only_their_own_part_of_the_objects(monkeypatch):
    model = disa.build(disa.configure(dict(dataset="tetrominoes", preset="quick", slots=5)))
    areas = torch.tensor([[0.1, 0.5, 0.25, 0.15, 0], [0.7, 0.2, 0.1, 0, 0]])  # three objects, and two
    monkeypatch.setattr(model, "decode", lambda _: Drawing(areas.log()[..., None], None))
    slots = Slots(torch.randn(2, 5, 64), None, torch.randn(2, 5, 2), torch.rand(2, 5, 2))
    edited, (texture, shape) = disa.edits(model, slots), slots.vectors.chunk(2, dim=2)
    assert torch.equal(edited["swap textures"].vectors[0], torch.cat([texture[0, [2, 1, 3, 0, 4]], shape[0]], dim=1))
    assert torch.equal(edited["swap shapes"].vectors[1], torch.cat([texture[1], shape[1, [0, 2, 1, 3, 4]]], dim=1))
    assert torch.equal(edited["next textures"].vectors[1, 1:3, :32], texture[0, [3, 0]])
    assert torch.equal(edited["new textures"].vectors[..., 32:], shape)
    assert (edited["moved"].position != slots.position).any(dim=2).nonzero().tolist() == [[0, 2], [1, 1]]


def test_moving_the_frames_moves_the_drawing():
    torch.manual_seed(0)
    model = disa.build(disa.configure(dict(dataset="tetrominoes", preset="quick")))
    slots = Slots(torch.randn(1, 4, 64), None, torch.randn(1, 4, 2), 0.2 + torch.rand(1, 4, 2))
    moved = slots._replace(position=slots.position + torch.tensor([3, 5]) * 2 / 34)
    before, after = (model.decode(s).masks.view(4, 35, 35) for s in (slots, moved))
    torch.testing.assert_close(after[:, 5:, 3:], before[:, :-5, :-3])


def test_edit_and_compose_draw_the_chosen_scenes(trained, records, tmp_path):
    def first_tile(path, left):
        return np.asarray(Image.open(path))[18 : 18 + 112 : 7, left : left + 112 : 7]

    scene = data.load("tetrominoes", "all", records, size=16).images[7].permute(1, 2, 0)
    command("disa.py", "edit", trained / "disa.py", "--scenes", 7, 2, "--out", tmp_path)
    assert (
        np.array_equal(first_tile(tmp_path / "edit.png", 4), scene) and Image.open(tmp_path / "edit.gif").n_frames > 1
    )
    words = "l2c.py", "compose", trained / "l2c.py", "--out", tmp_path, "--scenes", 7, 2
    assert command(*words, "--drop", 1, "--add", 0, 3).startswith("A0 A2 A3 B0 B3: ")
    assert np.array_equal(
        first_tile(tmp_path / "compose.png", Image.open(tmp_path / "compose.png").width - 7 * 116), scene
    )
    assert "from 0 to 3" in refusal(*words, "--add", 4) and "no scene 24" in refusal(*words[:-1], 24)


@both
def test_segment_works_at_each_photos_own_size(script, trained, tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(30, 50), dtype=np.uint8)
    photos = [save(grey, tmp_path / "a/x.png"), save(grey.astype(np.uint16) * 257, tmp_path / "b/x.PNG")]
    command(script, "segment", trained / script, *photos, "--out", tmp_path)
    ids = [np.asarray(Image.open(tmp_path / f"x-{number}-ids.png")) for number in (1, 2)]
    assert ids[0].shape == (30, 50) and ids[0][:, 10:40].max() < 4 and np.array_equal(*ids)
    assert Image.open(tmp_path / "x-1-overlay.png").size == (50, 30)
    assert len(np.load(tmp_path / "x-2-slots.npy")) == max(4, ids[0].max() + 1)
    photos[0].write_text("no image")
    assert "x.png" in refusal(script, "segment", trained / script, *photos, "--out", tmp_path / "rest")
    assert [path.name for path in tmp_path.glob("rest/*-ids.png")] == ["x-2-ids.png"]


def test_segment_gives_every_image_its_own_files(trained, tmp_path):
    names = "a/x.png", "b/X.png", "c/x-1.png", "c/x-1.jpg", "c/more/x.png"
    photos = [save(np.zeros((20, 20 + n), np.uint8), tmp_path / name) for n, name in enumerate(names)]
    command("disa.py", "segment", trained / "disa.py", *photos[:2], tmp_path / "c", "--out", tmp_path / "out")
    assert sorted(Image.open(path).width for path in tmp_path.glob("out/**/*-ids.png")) == [20, 21, 22, 23, 24]


@pytest.mark.parametrize("tall", [False, True])
def test_segment_finds_in_the_central_square_what_eval_scores_and_covers_the_rest(tmp_path, tall):
    scenes, run = data.load("tetrominoes", "val").first(12), "pretrained/disa-tetrominoes"
    true = scenes.masks + (scenes.masks > 0) * 3 * (torch.arange(12) // 4)[:, None, None]
    images, true = (torch.cat(x.split(4), dim=-2 if tall else -1) for x in (scenes.images, true))  # nine objects each
    for n, image in enumerate(images):
        save(image.permute(1, 2, 0).numpy(), tmp_path / f"wide/{n}.png")
    command("disa.py", "segment", run, tmp_path / "wide", "--out", tmp_path)
    ids = torch.tensor(np.stack([Image.open(tmp_path / f"{n}-ids.png") for n in range(4)]))
    central = disa.load(run)(data.load("folder", "all", tmp_path / "wide", size=35).images).masks.argmax(dim=1)
    assert sorted(ids.narrow(1 if tall else 2, 35, 35).tolist()) == sorted(central.tolist())
    assert metrics.ari(true, ids, foreground=True).mean() > 0.8


def test_tables_show_every_seed_and_merge_only_equal_recipes(trained, tmp_path):
    results = json.loads((trained / "disa.py/results.json").read_text())
    assert "--steps 3" in results["changes"] and not any("warmup" in change for change in results["changes"])
    variants = [dict(seed=1, fg_ari=90), dict(seed=2, fg_ari=80), dict(seed=3, fg_ari=50, changes=["--no-sobel"])]
    for index, variant in enumerate([*variants, dict(seed=4, source="generated")]):
        (tmp_path / str(index)).mkdir()
        (tmp_path / f"{index}/results.json").write_text(json.dumps(results | {"changes": []} | variant))
    shutil.copytree(tmp_path / "0", tmp_path / "copy")
    official, generated = command("metrics.py", *sorted(tmp_path.iterdir())).split("###")[1:]
    assert "| disa, quick | 1, 2 | 85.00 ± 7.07 (90.00, 80.00) |" in official
    assert (
        "| disa, quick --no-sobel | 3 | 50.00 |" in official and "as published" in official and "94.4 ± 3.6" in official
    )
    assert "(generated)" in generated and "| disa, quick | 4 |" in generated
