"""SLATE+ and the real-world variant. Stable Diffusion is a small random U-Net of the same class."""

import json
import signal
import sys

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn

import l2c
from extras import slate, stable_l2c
from helpers import command, refusal
from support.training import checkpoints, runs
from test_runs import checkpoint, log


class Thumbnails(nn.Module):
    """Has the VAE's shapes, without its cost."""

    def encode(self, image):
        return F.pad(F.avg_pool2d(image, 8), (0, 0, 0, 0, 0, 1))

    def decode(self, latents):
        return F.interpolate(latents[:, :3], scale_factor=8)


def write_stable_diffusion(folder, prediction="epsilon", channels=4):
    diffusers.UNet2DConditionModel(
        in_channels=channels,
        block_out_channels=(32,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=24,
    ).save_pretrained(folder / "unet")
    # The class and the numbers of version 1's published schedule.
    diffusers.PNDMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", prediction_type=prediction
    ).save_pretrained(folder / "scheduler")
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(folder / "dino")
    return "--dino", folder / "dino", "--stable-diffusion", write_stable_diffusion(folder / "sd")


@pytest.fixture
def words(records, published, monkeypatch):
    """The command line of a tiny run of either script."""
    real = l2c.load_codec
    monkeypatch.setattr(
        l2c, "load_codec", lambda space, *rest: real(space, *rest) if space == "pixel" else Thumbnails()
    )
    own = {
        "extras.slate": ("--size", 16, "--backbone-width", 16, "--features", 16, "--codes", 32),
        "extras.stable_l2c": (*published, "--size", 64, "--stride", 8, "--first-phase", 2, "--second-phase", 2),
    }
    common = "--dataset tetrominoes --split all --device cpu --batch-size 4 --dim 16 --width 16 --depth 1 --steps 6"
    return lambda script, out: (script, *common.split(), "--data", records, "--out", out, *own[script])


@pytest.mark.parametrize("script, model", [("extras.slate", "slate"), ("extras.stable_l2c", "stable-l2c")])
def test_train_resume_score_and_tabulate(script, model, words, tmp_path, monkeypatch):
    def stop_at_step_3(self, *norm, **options):
        write_row(self, *norm, **options)
        if self.step == 3:
            signal.raise_signal(signal.SIGTERM)

    command(*words(script, tmp_path / "whole"))
    write_row = runs.Run.log
    monkeypatch.setattr(runs.Run, "log", stop_at_step_3)
    with pytest.raises(SystemExit):
        command(*words(script, tmp_path / "broken"))
    assert checkpoint(tmp_path / "broken")["step"] == 3
    command(*words(script, tmp_path / "broken"))
    whole, broken = (checkpoint(tmp_path / name)["model"] for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert log(tmp_path / "broken") == log(tmp_path / "whole")

    results = json.loads((tmp_path / "whole/results.json").read_text())
    assert json.loads(command(script, "eval", tmp_path / "broken", "--json", "--device", "cpu")) == results
    table = command("metrics.py", tmp_path / "whole")
    assert f"| {model}, quick " in table and f"| 0 | {results['fg_ari']:.2f} |" in table
    assert command(script, "compose", tmp_path / "whole", "--take", 1, "--add", 2).startswith("A1 B2: ")
    assert model in refusal("l2c.py", "eval", tmp_path / "whole")


def small_slate():
    torch.manual_seed(0)
    return slate.build(
        slate.configure(dict(dataset="textured", preset="quick", codes=8, size=16, waves=0, features=64, iterations=5))
    ).eval()


def test_the_transformer_cannot_see_later_tokens():
    model, tokens, slots = small_slate(), torch.randint(8, (2, 15)), torch.randn(2, 5, 64)
    logits = model.next_tokens(tokens, slots)
    for place in range(15):
        changed = tokens.clone()
        changed[:, place] = (tokens[:, place] + 1) % 8
        moved = (model.next_tokens(changed, slots) != logits).any(dim=2).any(dim=0)
        assert moved.tolist() == [row > place for row in range(16)]  # row i names token i
    assert (model.next_tokens(tokens, slots + torch.randn(2, 5, 64)) != logits).any(dim=2).all()


def test_slate_learns_to_write_back_its_images():
    model, pixels = small_slate(), torch.randint(256, (2, 3, 4, 4)).repeat_interleave(4, 2).repeat_interleave(4, 3)
    latents, noise = F.pixel_unshuffle(pixels / 127.5 - 1, 4), torch.randn(2, 5, 64)
    model.codebook.fit(latents.flatten(2).mT.flatten(0, 1))
    adam = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        adam.zero_grad()
        model(pixels, latents, noise).backward()
        adam.step()
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == [
        "encoder.attention.mean",
        "encoder.attention.log_deviation",
    ]
    written = model.sample(model.encoder(pixels / 127.5 - 1, noise)[0], (48, 4, 4)).flatten(2).mT
    codes = model.codebook.codes
    assert torch.equal(written, codes[torch.cdist(latents.flatten(2).mT, codes).argmin(dim=2)])


def test_a_step_of_slate_compiles_as_one_graph():
    model, batch = small_slate(), (torch.randint(256, (2, 3, 16, 16)), torch.randn(2, 48, 4, 4), torch.randn(2, 5, 64))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(*batch), model(*batch))


def test_the_codebook_is_k_means():
    from sklearn.cluster import KMeans

    cells, codebook = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0)), slate.Codebook(32, 4)
    codebook.fit(cells)
    error = (codebook.codes[codebook.tokens(cells)] - cells).square().sum()
    assert error == pytest.approx(KMeans(32, random_state=0).fit(cells).inertia_, rel=0.06)
    codebook.fit(cells[:3].repeat(10, 1))  # fewer distinct cells than codes
    torch.testing.assert_close(codebook.codes[codebook.tokens(cells[:3])], cells[:3])


def test_which_weights_change_in_each_phase(words, tmp_path, monkeypatch):
    def part(name):
        if ".unet." in name:
            return "keys and values" if ".attn2.to_k." in name or ".attn2.to_v." in name else "the rest of the U-Net"
        return "dino" if ".vit." in name else "words" if ".as_words." in name else name.split(".")[0]

    def remember(self, *norm, **options):
        write_row(self, *norm, **options)
        states.append({name: value.clone() for name, value in self.model.state_dict().items()})

    write_row, states = runs.Run.log, []
    monkeypatch.setattr(runs.Run, "log", remember)
    command(*words("extras.stable_l2c", tmp_path))
    changed = [{part(n) for n in a if not torch.equal(a[n], b[n])} for a, b in zip(states, states[1:], strict=False)]
    first = {"encoder", "words", "keys and values"}
    assert changed == [first, {"surrogate"}, {"surrogate"}, first | {"surrogate"}, first | {"surrogate"}]
    assert {part(name) for name in checkpoint(tmp_path)["model"]} == first | {"surrogate"}
    losses = [[name for name in ("diffusion", "recon", "prior", "reg") if row[name]] for row in log(tmp_path)[::2]]
    assert losses == [["diffusion"], ["recon"], ["diffusion", "recon", "prior", "reg"]]


def test_the_baseline_with_a_frozen_u_net_saves_only_its_own_weights(words, tmp_path):
    command(*words("extras.stable_l2c", tmp_path), "--model", "stable-lsd", "--first-phase", 6, "--no-tune-keys")
    assert not any("unet" in name or "surrogate" in name for name in checkpoint(tmp_path)["model"])
    assert "recon" not in log(tmp_path)[0]


def test_paper_phases_are_the_appendixs():
    c = stable_l2c.configure(dict(dataset="bdd100k", preset="paper", steps=440))
    assert (c.first_phase, c.second_phase, c.steps - c.first_phase - c.second_phase) == (200, 140, 100)
    assert stable_l2c.configure(dict(dataset="bdd100k", preset="paper", model="stable-lsd")).steps == 300_000


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_noise_levels_and_guesses_are_those_of_diffusers(prediction, published, tmp_path):
    folder = write_stable_diffusion(tmp_path, prediction)
    given = dict(dataset="textured", preset="quick", dim=16, dino=str(published[1]), stable_diffusion=str(folder))
    diffusion = stable_l2c.build(stable_l2c.configure(given)).diffusion
    np.testing.assert_allclose(
        diffusion.alpha_bar, np.cumprod(1 - np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2), 1e-4
    )

    scheduler = diffusers.DDPMScheduler.from_pretrained(folder, subfolder="scheduler", clip_sample=False)
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder, subfolder="unet")
    (clean, noise), slots, t = torch.randn(2, 1, 4, 8, 8), torch.randn(1, 3, 16), torch.tensor([400])
    noisy = scheduler.add_noise(clean, noise, t)
    torch.testing.assert_close(diffusion.add_noise(clean, t, noise), noisy)
    theirs = scheduler.step(unet(noisy, 400, diffusion.denoiser.as_words(slots)).sample, 400, noisy)
    torch.testing.assert_close(diffusion.guess_clean(noisy, t, slots), theirs.pred_original_sample)


def test_wrong_or_missing_models_and_packages_are_named(words, published, tmp_path, monkeypatch):
    run = words("extras.stable_l2c", tmp_path / "run")
    assert "name a folder that holds it with --dino" in refusal(*run, "--dino", tmp_path)
    inpainting = write_stable_diffusion(tmp_path / "inpainting", channels=9)
    assert "not a text-to-image model" in refusal(*run, "--stable-diffusion", inpainting)
    unet = diffusers.UNet2DConditionModel.from_pretrained(published[3], subfolder="unet")
    unet.save_pretrained(inpainting / "unet", safe_serialization=False)  # a pickle, which could run code
    (inpainting / "unet/diffusion_pytorch_model.safetensors").unlink()
    assert "--stable-diffusion" in refusal(*run, "--stable-diffusion", inpainting)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert "pip install transformers diffusers" in refusal(*run)


def test_slate_has_no_flags_of_the_diffusion_decoder():
    assert "--prior" in refusal("extras.slate", "--dataset", "textured", "--prior", 1)


def test_the_real_dino_sees_a_photo_as_its_own_preprocessing_would_show_it(samples, dino_folder):
    photo = Image.open(next((samples / "bdd100k").glob("*.jpg"))).resize((128, 128))
    recipe = checkpoints.read_json(dino_folder / "preprocessor_config.json")
    pixels = (np.asarray(photo.resize((224, 224), Image.Resampling.BILINEAR)) / 255 - recipe["image_mean"]) / recipe[
        "image_std"
    ]
    theirs = transformers.Dinov2Backbone.from_pretrained(dino_folder)(
        torch.tensor(pixels).float().permute(2, 0, 1)[None]
    )
    ours = stable_l2c.Dino(str(dino_folder), 16)(torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None] / 127.5 - 1)
    assert F.cosine_similarity(ours, theirs.feature_maps[-1]).mean() > 0.99
