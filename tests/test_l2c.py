import numpy as np
import pytest
import torch
from torch import nn

import data
import l2c
from diffusion_decoder import VAE, Attention, Diffusion, Patches
from support import UserError


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make(count=4, **flags):
    config = l2c.configure(dict(dataset="textured", preset="quick", slots=5, **flags))
    pixels = torch.randint(256, (count, 3, config.size, config.size))
    return config, l2c.build(config), l2c.draw_batch(config, pixels, Patches().encode(pixels / 127.5 - 1))


def count(module):
    return sum(p.numel() for p in module.parameters())


def test_parameter_counts_are_the_released_models():
    with torch.device("meta"):
        model, vae = l2c.build(l2c.configure(dict(dataset="clevrtex", preset="paper"))), VAE()
    denoiser, transformer = model.diffusion.denoiser, model.surrogate.transformer
    assert count(vae) == 83_653_863
    assert count(model.encoder.backbone) == 57_093_696
    assert count(model.encoder.attention) + count(model.encoder.mlp) == 483_072
    assert count(denoiser) - count(denoiser.read_slots) == 366_051_652
    assert count(transformer.blocks) + count(transformer.out[0]) == 18_908_928


@pytest.mark.parametrize(
    "loss, reaches",
    [
        ("diffusion", {"encoder", "diffusion"}),
        ("recon", {"encoder", "surrogate"}),
        ("prior", {"encoder"}),
        ("reg", {"encoder"}),
    ],
)
def test_where_each_gradient_goes(loss, reaches):
    config, model, batch = make()
    getattr(l2c.ComputeLosses(config, model, Patches())(*batch), loss).backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == reaches
    assert model.encoder.backbone.half_size[0][0].weight.grad.any()


@pytest.mark.parametrize(
    "flags",
    [{}, dict(backbone="unet", denoiser="unet", denoiser_width=32, stride=2, size=64, predict="noise", waves=0)],
)
def test_every_weight_but_the_gaussian_learns_in_mixed_precision(flags):
    config, model, batch = make(2, **flags)
    if model.encoder.summary:  # as after its first step
        nn.init.normal_(model.encoder.summary.projection, std=0.01)
    with torch.autocast("cpu", cache_enabled=False):
        losses = l2c.ComputeLosses(config, model, Patches())(*batch)
    sum(losses).backward()
    assert {value.dtype for value in losses} == {torch.float32}
    assert [name for name, p in model.named_parameters() if not p.grad.any()] == [
        "encoder.attention.mean",
        "encoder.attention.log_deviation",
    ]


def test_prior_has_the_gradient_of_equation_6():
    config, model, pairs = make(predict="noise", denoiser="transformer")
    batch, slots = l2c.Batch(*(part.flatten(0, 1) for part in pairs)), torch.randn(4, 5, 64)
    composite = torch.randn_like(batch.latents, requires_grad=True)
    l2c.ComputeLosses(config, model, Patches()).prior(composite, slots, batch).backward()
    left = torch.tensor(np.cumprod(1 - np.linspace(0.00085, 0.012, 1000))).float()[batch.prior_t].view(4, 1, 1, 1)
    guess = model.diffusion.denoiser(
        left.sqrt() * composite + (1 - left).sqrt() * batch.prior_noise, batch.prior_t, slots
    )
    torch.testing.assert_close(
        composite.grad * composite.numel(), (1 - left) * (guess - batch.prior_noise), atol=1e-4, rtol=1e-3
    )


def test_regulariser_equals_enlarging_the_masks():
    config, model, pairs = make(stride=2)
    batch, attention = l2c.Batch(*(part.flatten(0, 1) for part in pairs)), torch.randn(4, 5, 256).softmax(dim=1)
    picture = torch.randn(4, 3, 32, 32)
    large = attention.view(4, 5, 16, 16).repeat_interleave(2, 2).repeat_interleave(2, 3)
    literal = np.mean(
        [
            sum(
                large[i, k] * (picture[i] - batch.image[i if batch.picks[i, k] == k else i ^ 1]).square().mean(0)
                for k in range(5)
            ).mean()
            for i in range(4)
        ]
    )
    assert l2c.ComputeLosses(config, model, Patches()).regulariser(
        Patches().encode(picture), attention, batch
    ) == pytest.approx(literal, rel=1e-5)


@pytest.mark.parametrize("mixing", ["index", "random"])
def test_mixing(mixing):
    _, _, batch = make(400, mixing=mixing, share_init=mixing == "index")
    names = 100 * torch.arange(400)[:, None] + torch.arange(5)
    mixed = l2c.mix(names[..., None], batch.picks.flatten(0, 1))[..., 0]
    assert (mixed // 200 == names // 200).all() and all(len(set(row)) == 5 for row in mixed.tolist())
    assert (mixed // 100 == names // 100).float().mean() == pytest.approx(0.5, abs=0.04)
    assert (mixed % 100 == names % 100).all() == torch.equal(*batch.slot_noise.unbind(1)) == (mixing == "index")


def test_the_denoising_loss_weighs_low_levels_up_to_its_cap():
    diffusion, clean = Diffusion(lambda noisy, t, slots: 0 * noisy, False, low_noise_weight=4), torch.ones(1, 1, 1, 1)
    left = np.cumprod(1 - np.linspace(0.00085, 0.012, 1000))
    losses = [diffusion.loss(clean, torch.tensor([t]), clean, None) for t in (0, 200, 999)]
    assert losses == pytest.approx([4, 1 + 0.16 * left[200] / (1 - left[200]), 1], rel=1e-3)


def test_a_small_denoiser_that_adds_nothing_is_the_best_linear_guess():
    diffusion = make()[1].diffusion
    nn.init.zeros_(diffusion.denoiser.last.weight), nn.init.zeros_(diffusion.denoiser.last.bias)
    clean, t = 0.4 * torch.randn(32, 48, 8, 8), torch.full((32,), 150)
    noisy = diffusion.add_noise(clean, t, torch.randn_like(clean))
    slope = (noisy * clean).sum() / noisy.square().sum()
    torch.testing.assert_close(
        diffusion.guess_clean(noisy, t, torch.randn(32, 5, 64)), slope * noisy, rtol=0.03, atol=0
    )


def test_the_fourier_summary_and_surrogate_move_with_their_object():
    _, model, _ = make()
    summary, slots, step = model.encoder.summary, torch.randn(1, 1, 64), torch.tensor([3, 5]) * 2 / 31
    nn.init.normal_(summary.projection, std=0.1)
    image, attention = torch.rand(1, 3, 32, 32), nn.functional.pad(torch.rand(1, 1, 8, 8), (4, 20, 4, 20))
    before, after = (
        summary(slots, attention.roll(by, (2, 3)).flatten(2), image.roll(by, (2, 3))) for by in ((0, 0), (5, 3))
    )
    torch.testing.assert_close(after, before + nn.functional.pad(2 * step, (0, 62)), atol=1e-4, rtol=0)
    assert (before - slots)[..., 2:].abs().mean() > 0.1

    waves, amplitudes = model.surrogate.waves, torch.randn(1, 1, 1, 192)
    before, after = (
        (a @ waves(waves.points).T).view(32, 32) for a in (amplitudes, waves.moved(amplitudes, step[None, None]))
    )
    torch.testing.assert_close(after[5:, 3:], before[:-5, :-3], atol=1e-3, rtol=0)


def test_the_sampler_draws_from_the_denoisers_distribution():
    """For data from N(2, 0.5^2) the best denoiser is known in closed form."""

    class Ideal(nn.Module):
        def forward(self, noisy, t, slots):
            signal, sigma = diffusion.amplitudes(t)
            return sigma * (noisy - 2 * signal) / (0.25 * signal**2 + sigma**2)

    diffusion = Diffusion(Ideal())
    few, many = (diffusion.sample(torch.zeros(1, 1, 1), (1, 100, 100), steps) for steps in (25, 500))
    assert few.mean() == pytest.approx(2, abs=0.03) and few.std() == pytest.approx(0.5, abs=0.09)
    assert many.mean() == pytest.approx(2, abs=0.03) and many.std() == pytest.approx(0.5, abs=0.02)


def test_attention_is_pytorchs():
    ours, theirs = Attention(16, 4, out_bias=False), nn.MultiheadAttention(16, 4, bias=False, batch_first=True)
    theirs.load_state_dict(
        {
            "in_proj_weight": torch.cat([ours.query.weight, ours.key.weight, ours.value.weight]),
            "out_proj.weight": ours.out.weight,
        }
    )
    x, context = torch.randn(2, 7, 16), torch.randn(2, 3, 16)
    torch.testing.assert_close(ours(x, context), theirs(x, context, context)[0])


def test_a_step_compiles_as_one_graph():
    config, model, batch = make(2)
    module = l2c.ComputeLosses(config, model, Patches())
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(*batch), module(*batch))


def test_vae_reproduces_the_published_one(samples, vae_file):
    expected, vae = np.load(samples / "vae_expected.npz"), VAE.pretrained(vae_file)
    latents = vae.encode(torch.from_numpy(expected["image"]).permute(0, 3, 1, 2) / 127.5 - 1)
    np.testing.assert_allclose(latents / 0.18215, expected["mean"], atol=1e-3)
    np.testing.assert_allclose(vae.decode(latents), expected["decoded"], atol=1e-3)


def test_another_vae_file_is_refused(tmp_path):
    (tmp_path / "vae.safetensors").write_bytes(b"something else")
    with pytest.raises(UserError, match="vae.safetensors is another file than https://.*/sd-vae-ft-ema/"):
        VAE.pretrained(tmp_path / "vae.safetensors")


def test_latents_are_computed_once_and_follow_their_images(records):
    class Counting(Patches):
        SHA256, seen = "", 0

        def encode(self, image):
            self.seen += len(image)
            return super().encode(image)

    scenes, vae = data.load("tetrominoes", "all", records, size=16), Counting()
    for some in scenes, scenes, scenes.first(5):
        torch.testing.assert_close(
            vae.decode(l2c.cached_latents(some, vae, torch.device("cpu"))), some.images / 127.5 - 1
        )
    assert vae.seen == 24 + 5


def test_the_schedule_is_level_in_the_paper_and_rises_and_falls_in_quick():
    paper, quick = (l2c.configure(dict(dataset="textured", preset=name)) for name in ("paper", "quick"))
    assert [l2c.schedule(paper, step) for step in (1, 200_000)] == [1, 1]
    assert [l2c.schedule(quick, step) for step in (25, 2000, 3251, 4000)] == pytest.approx([0.25, 1, 0.5, 1 / 1500])
