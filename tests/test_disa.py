"""SA, ISA and DISA. Each shortcut in their code is held to the literal equation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import disa
from isa import InvariantSlotAttention
from slot_attention import Broadcast, ConvDecoder, PixelDecoder, SlotAttention, Slots, SlotUpdate, grid
from support.training import optimiser


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def make(model="disa", preset="paper", dataset="tetrominoes", **flags):
    config = disa.configure(dict(model=model, preset=preset, dataset=dataset, **flags))
    return config, disa.build(config)


def assert_same_function(ours, literal, inputs):
    torch.testing.assert_close(ours, literal, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(ours)
    for a, b in zip(
        *(torch.autograd.grad(y, inputs, direction, materialize_grads=True) for y in (ours, literal)), strict=True
    ):
        torch.testing.assert_close(a, b, atol=1e-4 * (1 + b.abs().max().item()), rtol=0)


@pytest.mark.parametrize(
    "dataset, counts",
    [
        ("tetrominoes", [235_940, 250_692, 372_212]),
        ("multi-dsprites", [235_940, 250_844, 372_284]),
        ("clevr6", [890_372, 898_948, 1_634_976]),
        ("clevrtex", [890_372, 899_248, 1_635_120]),
    ],
)
def test_parameter_counts_are_the_released_models(dataset, counts):
    assert [
        sum(p.numel() for p in make(model, dataset=dataset)[1].parameters()) for model in ("sa", "isa", "disa")
    ] == counts


def test_slot_update_is_a_gru_cell():
    update, cell = SlotUpdate(8, 16), nn.GRUCell(8, 8)
    cell.weight_ih, cell.bias_ih = update.from_update.parameters()
    cell.weight_hh, cell.bias_hh = update.from_slot.parameters()
    slots, news = torch.randn(2, 5, 8)
    literal = cell(news, slots)
    assert_same_function(update(slots, news), literal + update.mlp(literal), list(update.parameters()))


@pytest.mark.parametrize("kind, doublings", [("conv", 0), ("conv", 2), ("pixel", 0)])
def test_decoders_equal_broadcasting(kind, doublings):
    decoder = ConvDecoder(6, 8, 4, 12, 3, doublings) if kind == "conv" else PixelDecoder(6, 8, 4, 12, 3, waves=3)
    inputs = vector, slope, centre = [
        torch.randn(shape, requires_grad=True) for shape in ((2, 3, 6), (2, 6), (2, 3, 1, 2))
    ]
    side = 12 >> doublings
    points = (grid(side) - centre) / 0.7
    canvas, broadcast = vector[:, :, None] + points @ slope, Broadcast(vector, slope, lambda p: (p - centre) / 0.7)
    torch.testing.assert_close(broadcast.at(grid(side)), canvas)
    if kind == "conv":
        literal = (
            decoder.rest(decoder.first(canvas.reshape(6, side, side, 6).permute(0, 3, 1, 2)))
            .flatten(2)
            .mT.reshape(2, 3, 144, 4)
        )
    else:
        phases = points @ decoder.frequencies
        literal = decoder.rest(
            decoder.from_slot(canvas) + decoder.from_point(torch.cat([points, phases.sin(), phases.cos()], -1))
        )
    some = decoder(broadcast, torch.tensor([[5, 140], [0, 77]]))
    torch.testing.assert_close(some, torch.stack([literal[0][:, [5, 140]], literal[1][:, [0, 77]]]))
    assert_same_function(decoder(broadcast), literal, [*inputs, *decoder.parameters()])


@pytest.mark.parametrize("implicit", [False, True])
def test_slot_attention_is_locatellos_algorithm_1(implicit):
    m, features, noise = SlotAttention(5, 8, 3, implicit=implicit), torch.randn(2, 36, 5), torch.randn(2, 4, 8)
    slots, x = m.mean + m.log_deviation.exp() * noise, m.norm(features)
    for iteration in range(3):
        slots = slots.detach() if implicit and iteration == 2 else slots
        attention = (torch.einsum("bnd,bkd->bnk", m.key(x), m.query(slots)) / 8**0.5).softmax(dim=2) + 1e-8
        slots = m.update(slots, torch.einsum("bnk,bnd->bkd", attention / attention.sum(1, True), m.value(x)))
    ours = torch.cat(m(features, noise), -1)
    assert_same_function(ours, torch.cat([slots, attention.mT], -1), list(m.parameters()))


def test_sa_decodes_slots_that_are_copied_to_every_pixel():
    model, slots = make("sa", size=7)[1], torch.randn(2, 4, 64)
    y, x = torch.meshgrid(*[torch.linspace(0, 1, 7)] * 2, indexing="ij")
    canvas = slots.view(8, 1, 1, 64) + model.decoder_code.linear(torch.stack([y, x, 1 - y, 1 - x], dim=-1))
    out = model.decoder.rest(model.decoder.first(canvas.permute(0, 3, 1, 2))).reshape(2, 4, 4, 49)
    literal = (out[:, :, 3:].softmax(dim=1) * out[:, :, :3]).sum(dim=1).mT
    assert_same_function(model.decode(Slots(slots, None)).image, literal, list(model.parameters()))


def test_the_texture_half_is_equation_6():
    (config, m), image = make(size=8), torch.rand(2, 3, 8, 8)
    noise = disa.first_noise(config, image)
    shape = m.attention(m.shape_encoder(disa.sobel(image)), noise)
    relative = (grid(8) - shape.position[:, :, None]) / (5 * shape.scale[:, :, None])
    values = m.texture_mlp(m.texture_value(m.texture_encoder(image))[:, None] + m.texture_code(relative))
    texture = m.texture_head(torch.einsum("bkn,bknd->bkd", F.normalize(shape.attention, p=1, dim=2), values))
    assert_same_function(m.encode(image, noise).vectors, torch.cat([texture, shape.vectors], -1), list(m.parameters()))


def test_the_schedules():
    paper, quick = (disa.configure(dict(dataset="tetrominoes", preset=name)) for name in ("paper", "quick"))
    assert [disa.schedule(paper, s) for s in (5000, 10_000, 100_000)] == pytest.approx([0.48297, 0.93303, 0.5], 1e-4)
    assert [disa.schedule(quick, s) for s in (50, 2000, 4951, 7000)] == pytest.approx([0.5, 1, 0.5, 1 / 4100])


def test_plain_convolutions_start_like_transposed_ones():
    ours = torch.stack([ConvDecoder(32, 32, 1, 8, 3, 0).rest[-1].weight for _ in range(10)])
    assert ours.std().item() == pytest.approx(nn.ConvTranspose2d(3200, 1, 3).weight.std().item(), rel=0.05)


def test_invariant_attention_equals_equations_1_to_4():
    m, features, points = InvariantSlotAttention(5, 6, 8, 3, 3, 16), torch.randn(2, 36, 5), grid(6)
    slots = first = m.first_slots.expand(2, -1, -1)
    position, scale, x = m.first_positions[None], m.first_scales[None], m.norm(features)[:, None]
    for iteration in range(4):
        if iteration == 2:
            slots = slots.detach() + first - first.detach()
        code = m.code((points - position[:, :, None]) / (5 * scale[:, :, None]))
        keys, values = (
            m.out(m.hidden(norm(f(x) + code)).relu()) for norm, f in ((m.key_norm, m.key), (m.value_norm, m.value))
        )
        attention = (torch.einsum("bkd,bknd->bkn", m.query(slots), keys) / 8**0.5).softmax(1) + 1e-8
        weights = attention / attention.sum(-1, keepdim=True)
        if iteration < 3:
            slots = m.update(slots, torch.einsum("bkn,bknd->bkd", weights, values))
        position = weights @ points
        scale = torch.einsum("bkn,bknd->bkd", weights, (points - position[:, :, None]) ** 2).sqrt()
    ours = m(features, torch.zeros(2, 3, 12))
    assert_same_function(torch.cat(ours, -1), torch.cat([slots, attention, position, scale], -1), list(m.parameters()))


def test_sobel_equals_the_doubled_kernels():
    image, kernel = torch.rand(2, 3, 9, 9), torch.tensor([[2.0, 0, -2], [4, 0, -4], [2, 0, -2]])
    large = F.interpolate(image, 27, mode="bilinear").reshape(6, 1, 27, 27)
    edges = (F.conv2d(large, torch.stack([kernel, kernel.T])[:, None]).square().sum(1) + 1e-8).sqrt()
    torch.testing.assert_close(
        disa.sobel(image), F.interpolate(edges.view(2, 3, 25, 25).mean(1, True), 9, mode="bilinear")
    )


def test_the_strongest_edge_is_the_same_for_red_and_yellow():
    red, yellow = torch.rand(1, 1, 8, 8) * torch.tensor([[1.0, 0, 0], [1, 1, 0]])[:, None, :, None, None]
    for strongest, ratio in (False, 2), (True, 1):
        _, m = make(size=8, strongest_edge=strongest)
        torch.testing.assert_close(m.edges(yellow), ratio * m.edges(red), atol=1e-3, rtol=0)
    torch.testing.assert_close(m.edges(red), 1.5 * disa.sobel(red), atol=1e-3, rtol=0)


def test_under_a_square_root_a_quarter_of_the_contrast_gives_half_the_edge():
    (config, m), image, seen = make(size=8, edge_power=0.5), torch.rand(1, 3, 8, 8), []
    m.shape_encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for contrast in 1, 0.25:
        m.encode(contrast * image, disa.first_noise(config, image))
    torch.testing.assert_close(seen[1], seen[0] / 2, atol=1e-3, rtol=0)
    torch.testing.assert_close(seen[0].square(), disa.sobel(image))


@pytest.mark.parametrize("dataset", ["tetrominoes", "clevr6"])
def test_variance_term_is_equation_7(dataset):
    config = disa.configure(dict(dataset=dataset, preset="paper", batch_size=5, slots=4))
    vectors = torch.randn(5, 4, 64, requires_grad=True)
    each = vectors.flatten(0, 1).var(dim=0)
    literal = 0.05 * (each[:32].mean() + each[32:].mean()) if dataset == "clevr6" else 0.32 * each[:32].mean()
    early, late = (
        disa.objective(config, step, 2, vectors, vectors.detach().mean(dim=(0, 1)))[0] for step in (1, 10_000)
    )
    assert_same_function(late, 2 + literal, [vectors])
    assert early == (2 if dataset == "clevr6" else late)


@pytest.mark.parametrize("preset", ["paper", "quick"])
@pytest.mark.parametrize("name", ["sa", "isa", "disa"])
def test_every_weight_gets_a_gradient_in_mixed_precision(name, preset):
    config, model = make(name, preset, size=12)
    with torch.autocast("cpu", cache_enabled=False):
        batch = disa.draw_batch(config, torch.randint(256, (2, 3, 12, 12)), 1)
        loss, *_ = disa.Reconstruction(model)(*batch)
        slots = model.encode(*batch[:2])
    loss.backward()
    assert {x.dtype for x in (loss, *slots) if x is not None} == {torch.float32}
    # A softmax over slots cannot see a constant that is added to every slot's mask.
    silent = [
        name
        for name, p in model.named_parameters()
        if not p.grad.any() and not (p.numel() == 1 and "mask_decoder" in name)
    ]
    assert silent == []


def test_masks_know_nothing_of_colour():
    config, model = make(size=12)
    image = torch.rand(2, 3, 12, 12)
    noise = disa.first_noise(config, image)
    plain, recoloured = model.encode(image, noise), model.encode(image.flip(1), noise)
    torch.testing.assert_close(plain.vectors[..., 32:], recoloured.vectors[..., 32:])
    assert not torch.allclose(plain.vectors[..., :32], recoloured.vectors[..., :32], atol=1e-5)
    repainted = plain._replace(vectors=torch.cat([torch.randn(2, 4, 32), plain.vectors[..., 32:]], -1))
    assert torch.equal(model.decode(plain).masks, model.decode(repainted).masks)


@pytest.mark.parametrize("name", ["sa", "isa", "disa"])
def test_a_step_compiles_as_one_graph(name):
    config, model = make(name, size=8)
    batch, module = disa.draw_batch(config, torch.randint(256, (2, 3, 8, 8)), 1), disa.Reconstruction(model)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(*batch), module(*batch))


def test_plain_noise_shifts_two_images_in_three():
    shifts = disa.draw_batch(make()[0], torch.zeros(3000, 3, 2, 2), 1)[0]
    assert torch.equal(shifts, shifts[..., :1, :1].expand_as(shifts)) and 0.29 < shifts.max() <= 0.3
    assert shifts.flatten(1).any(dim=1).float().mean() == pytest.approx(2 / 3, abs=0.03)


@pytest.mark.parametrize("flags", [{}, {"variance_of_shape": True}, {"model": "isa"}], ids=str)
def test_vector_noise_falls_on_just_the_numbers_that_the_variance_term_pulls_on(flags):
    config = disa.configure(dict(dataset="tetrominoes", preset="quick", variance=1.0, vector_noise=0.5) | flags)
    blur = disa.draw_batch(config, torch.zeros(500, 3, 2, 2), 1)[-1]
    vectors = torch.randn_like(blur, requires_grad=True)
    disa.objective(config, config.steps, torch.zeros(()), vectors, torch.zeros(()))[0].backward()
    torch.testing.assert_close(blur.std(dim=(0, 1)), 0.5 * vectors.grad.any(dim=(0, 1)), atol=0.05, rtol=0)


@pytest.mark.parametrize(("flags", "halfway"), [({}, 9500), ({"ramp_steps": 2000}, 950)], ids=str)
def test_mask_noise_rises_over_the_run_or_over_ramp_steps(flags, halfway):
    config = disa.configure(dict(dataset="tetrominoes", preset="quick", steps=20_000, mask_noise=2.0) | flags)
    spread = [disa.draw_batch(config, torch.zeros(200, 3, 2, 2), step)[-2].std() for step in (1, halfway, 2 * halfway)]
    gumbel = torch.pi / 6**0.5  # the deviation of the standard Gumbel distribution
    assert spread == pytest.approx([0, gumbel, 2 * gumbel], rel=0.03)


def test_steps_stretch_the_schedule():
    config = disa.configure(dict(dataset="clevrtex", preset="paper", steps=1500, half_life=7))
    assert (config.warmup, config.variance_start, config.half_life) == (100, 100, 7)


def test_muon_matches_pytorchs():
    ours, theirs = nn.Linear(48, 24), nn.Linear(48, 24)
    theirs.load_state_dict(ours.state_dict())
    start = ours.weight.detach().clone()
    muons = (
        optimiser.adam(ours, 1, 0.9, 0.01, decay=2),
        torch.optim.Muon([theirs.weight], 0.01, 2, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.weight.grad = torch.randn(24, 48)
        theirs.weight.grad = ours.weight.grad.clone()
        for muon in muons:
            muon.step()
    assert (ours.weight - theirs.weight).norm() < 0.03 * (theirs.weight - start).norm()  # theirs rounds to bf16


def test_one_optimiser_is_adam_for_the_rest_and_survives_an_overflow():
    ours, theirs = nn.Linear(48, 24), nn.Linear(48, 24)
    theirs.load_state_dict(ours.state_dict())
    both, plain = optimiser.adam(ours, 0.1, 0.9, 0.01), torch.optim.Adam([theirs.bias], 0.1, (0.9, 0.9))
    scaler, x = torch.GradScaler("cpu"), torch.randn(5, 48)
    for factor in 1, float("inf"), -2:
        scaler.scale(factor * ours(x).sum()).backward()
        scaler.unscale_(both), scaler.step(both), scaler.update(), both.zero_grad()
        if factor < 9:
            (factor * theirs(x).sum()).backward(), plain.step(), plain.zero_grad()
    torch.testing.assert_close(ours.bias, theirs.bias)
    assert ours.weight.isfinite().all() and scaler.get_scale() == 2**15
