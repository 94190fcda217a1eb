"""A result knows what it came from: which images the run has seen, and which runs are seeds of one recipe."""

import json
import shutil

import numpy as np
import pytest

import data
from helpers import ROOT, command, save
from support.datasets import generators
from test_folder import IDS, lay_out, photo
from test_runs import TINY


def train(images, out, *words):
    flags = "--dataset folder --preset quick --batch-size 4 --steps 2 --slots 3", TINY["disa.py"]
    return command("disa.py", *" ".join(flags).split(), "--data", images, "--out", out, *words)


def evaluate(run, *words):
    return json.loads(command("disa.py", "eval", run, "--json", *words))


def rows(*runs):
    return [line for line in command("metrics.py", *runs).splitlines() if line.startswith("| disa, ")]


def edit_config(run, change):
    (run / "config.json").write_text(json.dumps(change(json.loads((run / "config.json").read_text()))))


@pytest.fixture
def images(tmp_path):
    return lay_out(tmp_path / "images", "p{n}.png p{n}_mask.png", 30)


def test_a_result_counts_the_images_that_the_run_has_seen(images, tmp_path):
    train(images, run := tmp_path / "run")
    trained_on = data.load("folder", "train", images, size=32).images
    save(photo(99), images / "a.png")
    assert evaluate(run)["seen_images"] == 0
    assert f"not held out: it was trained on {len(trained_on)} of them" in command(
        "disa.py", "eval", run, "--split", "all"
    )
    save(trained_on[0].permute(1, 2, 0).numpy(), images / "test/copy.png")
    assert evaluate(run)["seen_images"] == 1


def test_an_older_run_keeps_its_split_or_cannot_tell(images, tmp_path):
    train(images, run := tmp_path / "run", "--hold-out", "order")
    (run / "seen.npy").unlink()
    edit_config(run, lambda config: {name: v for name, v in config.items() if name not in ("hold_out", "masks")})
    every_tenth = [int(name[1:-4]) for name in sorted(f"p{n}.png" for n in range(30))[1::10]]
    assert data.load("folder", "test", images, size=32, hold_out="order").images[:, 0, 0, 0].tolist() == every_tenth
    assert evaluate(run)["fingerprint"] == json.loads((run / "results.json").read_text())["fingerprint"]
    assert evaluate(run)["seen_images"] == 0 and "at step 2" in train(images, run)
    (run / "seen.npy").unlink()
    save(photo(99), images / "a.png")
    assert "cannot tell" in command("disa.py", "eval", run)


def test_runs_on_other_images_or_from_other_weights_are_not_seeds_of_one_recipe(images, tmp_path):
    other = shutil.copytree(images, tmp_path / "other")
    for folder in images, other:
        lay_out(folder / "test", "t{n}.png t{n}_mask.png")
    lay_out(other / "more", "q{n}.png")
    for name, folder in ("a|b", images), ("b", other):
        train(folder, tmp_path / name / "x|y")
        train(images, tmp_path / name / "tuned", "--init", tmp_path / name / "x|y")
    assert len(rows(*tmp_path.glob("*/x|y"))) == 2
    tuned = rows(*tmp_path.glob("*/tuned"))
    assert len(tuned) == 2 and all(row.replace(r"\|", "").count("|") == 6 for row in tuned)


def test_the_best_weights_of_an_unfinished_run_have_their_own_row(records, tmp_path):
    for name in "done", "unfinished":
        run = shutil.copytree(ROOT / "pretrained/disa-tetrominoes", tmp_path / name)
        if name == "unfinished":
            (run / "results.json").unlink()
        evaluate(run, "--best", "--data", records, "--split", "all")
    assert sum("best on validation" in row for row in rows(tmp_path / "done", tmp_path / "unfinished")) == 2


def test_a_table_shows_the_score_on_corrected_masks(images, tmp_path):
    train(images, run := tmp_path / "run")
    (before,) = rows(run)
    for mask in images.glob("*_mask.png"):
        save(np.rot90(IDS).copy(), mask)
    score = evaluate(run)["fg_ari"]
    assert rows(run) != [before] and f"| {score:.2f} |" in rows(run)[0] and len(rows(run)) == 1


def test_a_saved_recipe_never_changes(images, tmp_path):
    train(images, old := tmp_path / "old")
    train(images, new := tmp_path / "new", "--seed", 1)
    assert len(rows(old, new)) == 1
    edit_config(old, lambda config: {name: v for name, v in config.items() if name != "sparsity"})  # a field came later
    train(images, old)
    assert "sparsity" not in (old / "config.json").read_text() and len(rows(old, new)) == 2


def test_an_edited_generator_draws_new_scenes(tmp_path, monkeypatch):
    for level in 7, 9:
        (file := tmp_path / "generators.py").write_text(
            f"def draw(*a):\n    return (s := real(*a)) | dict(images=s['images'] * 0 + {level})"
        )
        exec(compile(file.read_text(), str(file), "exec"), names := {"real": generators.tetrominoes})
        monkeypatch.setitem(data.DATASETS, "mine", data.Dataset(35, 4, generate=names["draw"]))
        assert data.load("mine", "val").images.unique().tolist() == [level]


@pytest.mark.parametrize("name", ["tetrominoes", "multi-dsprites"])
def test_init_takes_the_architecture_of_its_source(tmp_path, name):
    scenes, source = data.load(name, "val").first(40), f"pretrained/disa-{name}"
    np.savez(file := tmp_path / "set.npz", images=scenes.images.numpy(), masks=scenes.masks.numpy())
    words = "--dataset", "folder", "--data", file, "--split", "all"
    command("disa.py", *words, "--init", source, "--steps", 1, "--lr", 1e-9, "--muon-lr", 0, "--out", tmp_path / "run")
    ours, theirs = evaluate(tmp_path / "run"), evaluate(shutil.copytree(ROOT / source, tmp_path / "source"), *words)
    assert ours["fg_ari"] == pytest.approx(theirs["fg_ari"], abs=0.1) and ours["fg_ari"] > 60
