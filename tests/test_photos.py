"""L2C on DINOv2's features, with a small random DINOv2."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

import metrics
from extras import photos, stable_l2c
from helpers import command, refusal, save
from support.training import runs
from test_folder import lay_out
from test_runs import TINY, checkpoint


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(folder / "dino")
    tiny = "--dataset folder --size 112 --features 8 --crops 20 --dim 16 --width 16 --slots 3 --batch-size 4 --steps 6"
    images = lay_out(folder / "images", "p{n}.png p{n}_mask.png", 12)
    return "extras.photos", *tiny.split(), "--dino", folder / "dino", "--data", images, "--out"


@pytest.mark.parametrize("prior", [0, 1])
def test_a_stopped_run_ends_bit_equal_and_computes_no_feature_twice(words, tmp_path, monkeypatch, prior):
    def stop_at_three(run, *arguments):
        log(run, *arguments)
        run.stop = 2 * (run.step == 3)

    command(*words, tmp_path / "whole", "--prior", prior)
    log, forward, sides = runs.Run.log, stable_l2c.Dino.forward, []
    monkeypatch.setattr(runs.Run, "log", stop_at_three)
    monkeypatch.setattr(stable_l2c.Dino, "forward", lambda *given: sides.append(given[2:]) or forward(*given))
    with pytest.raises(SystemExit, match="130"):
        command(*words, tmp_path / "broken", "--prior", prior)
    assert not sides
    command(*words, tmp_path / "broken", "--prior", prior)
    whole, broken = checkpoint(tmp_path / "whole"), checkpoint(tmp_path / "broken")
    torch.testing.assert_close(broken["model"], whole["model"], rtol=0, atol=0)
    assert not any("dino" in name for name in whole["model"]) and ("prior" in whole["log"][-1]) == bool(prior)


def test_a_run_folder_is_enough_to_score_segment_and_load(words, tmp_path):
    command(*words, tmp_path / "first")
    run = shutil.move(tmp_path / "first", tmp_path / "moved")
    results = json.loads((tmp_path / "moved/results.json").read_text())
    assert json.loads(command("extras.photos", "eval", run, "--json")) == results
    assert json.loads(command("extras.photos", "kmeans", run, "--json"))["fingerprint"] == results["fingerprint"]
    image = np.random.default_rng(0).integers(256, size=(112, 168, 3), dtype=np.uint8)
    command("extras.photos", "segment", run, save(image, tmp_path / "a.png"), "--out", tmp_path)
    model = photos.load(run)
    torch.manual_seed(0)
    masks = model(torch.from_numpy(image[None, :, 28:140]).permute(0, 3, 1, 2)).masks
    assert (np.asarray(Image.open(tmp_path / "a-ids.png"))[:, 28:140] == masks[0].argmax(dim=0).numpy()).mean() > 0.99
    assert "multiple of 56" in refusal(*words, tmp_path / "other", "--size", 100)


def test_explained_variance_is_scikit_learns():
    from sklearn.metrics import calinski_harabasz_score

    torch.manual_seed(0)
    x, masks = 2 + torch.randn(5, 6, 6), torch.rand(4, 6, 6) * torch.tensor([1, 0, 1, 1])[:, None, None]
    between, total = photos.explained(masks[None], x[None]), x.flatten(1).var(dim=1, correction=0).sum()
    theirs = calinski_harabasz_score(x.flatten(1).T, masks.argmax(dim=0).flatten())
    assert between / (total - between) * (36 - 3) / (3 - 1) == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize("grasp", [0.3, 0.9])
def test_kmeans_takes_over_by_name_where_the_slots_fail(words, tmp_path, capsys, grasp):
    command(*words, tmp_path)
    saved = checkpoint(tmp_path)
    assert saved["model"]["grasp"] == pytest.approx(saved["log"][-1]["val_grasp"], abs=1e-3)
    saved["model"]["grasp"].fill_(grasp)
    torch.save(saved, tmp_path / "checkpoint.pt")
    capsys.readouterr()
    slots = photos.load(tmp_path)(torch.rand(1, 3, 112, 112)).slots
    assert ("k-means" in capsys.readouterr().err) == slots.isnan().any() == (grasp < 0.7)
    ours, baseline = (json.loads(command("extras.photos", name, tmp_path, "--json")) for name in ("eval", "kmeans"))
    assert (ours == baseline) == (ours["model"] == "k-means") == (grasp < 0.7)


def test_a_checkpoint_without_a_grasp_opens_and_uses_its_slots(words, tmp_path):
    command(*words, tmp_path)
    saved = checkpoint(tmp_path)
    del saved["model"]["grasp"]
    torch.save(saved, tmp_path / "checkpoint.pt")
    model = photos.load(tmp_path)
    assert not model.failed and torch.equal(model.network.components.basis, saved["model"]["components.basis"])


def test_grasp_is_one_for_the_true_segments_and_zero_for_one_slot(words, tmp_path, monkeypatch):
    command(*words, tmp_path)
    model, true = photos.load(tmp_path), F.one_hot(torch.tensor([0, 1, 1, 2]).expand(2, 4, 4)).movedim(-1, 1).float()
    features = 100 * torch.einsum("bkhw,ck->bchw", true, model.network.components.basis[:, :3].sign())
    for masks, expected in (true, 1), (torch.ones_like(true), 0):
        monkeypatch.setattr(model, "attend", lambda _, masks=masks: metrics.Reading(masks, None, None))
        assert model.grasp(features) == pytest.approx(expected, abs=1e-4)


def test_components_are_scikit_learns():
    from sklearn.decomposition import PCA

    torch.manual_seed(0)
    features, components = 3 + torch.randn(9, 6, 4, 4) * torch.arange(1, 7)[:, None, None], photos.Components(6, 2)
    components.fit(features)
    ours = components(features).movedim(1, -1).flatten(0, 2)
    theirs = PCA(2).fit_transform(features.movedim(1, -1).flatten(0, 2).numpy())
    np.testing.assert_allclose(ours.flip(1).abs(), np.abs(theirs) / theirs.var(axis=0, ddof=1).mean() ** 0.5, atol=1e-4)


def test_a_coarse_mask_moves_to_the_images_edge():
    y, x = torch.meshgrid(torch.arange(64), torch.arange(64), indexing="ij")
    disc = (((x - 29) ** 2 + (y - 35) ** 2) < 300).long()[None]
    coarse = F.avg_pool2d(F.one_hot(disc).movedim(-1, 1).float().roll(2, dims=3), 8)
    masks = photos.follow_edges(coarse, disc[:, None].expand(-1, 3, -1, -1) * 0.5)
    before = F.interpolate(coarse, 64, mode="bilinear").argmax(dim=1)
    assert metrics.mbo(disc, before) < 0.9 and metrics.mbo(disc, masks.argmax(dim=1)) > 0.99
    torch.testing.assert_close(masks.sum(dim=1), torch.ones(1, 64, 64))


@pytest.mark.parametrize("script", TINY)
def test_pixel_models_name_this_script_and_say_when_they_have_memorised(script, tmp_path, capsys):
    for split, level in ("train", 20), ("val", 230), ("test", 230):
        save(np.full((16, 16, 3), level, np.uint8), tmp_path / f"images/{split}/a.png")
    train = script, *TINY[script].split(), *"--dataset folder --preset quick --steps 40 --batch-size 2".split()
    for split in "train", "all":
        command(*train, "--data", tmp_path / "images", "--split", split, "--out", tmp_path / split)
        said = capsys.readouterr().err
        assert "python -m extras.photos" in said and ("memorised" in said) == (split == "train")
