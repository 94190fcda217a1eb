"""Invariant Slot Attention (Biza et al. 2023): each slot sees the image from its own centre.

Plain Slot Attention tells a feature where it is in the image, so a slot must spend itself on
position, and the decoder must learn every shape at every place. Here a slot carries a position and
a scale beside its vector, and all coordinates are measured in that frame. An object that moves or
grows keeps its vector; only the frame changes. The frame needs no network: it is the mean and the
spread of the slot's own attention.

    features --> + embed((grid - position) / scale) -> attention --> slots --> decoder
                              ^                            |                      ^
                              +------ position, scale -----+----------------------+

    python isa.py                                         a one-minute demo of the invariance
    python disa.py --dataset tetrominoes --model isa      the model, trained and scored

Shapes:  B images   K slots   D numbers a slot   C channels   H hidden units   N feature positions
Equation numbers are those of the DISA paper (Majellaro et al. 2025), section 2.2.
"""

from functools import partial

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import slot_attention as sa
from slot_attention import SA, Broadcast, Decoder, Drawing, Encoder, Slots, compete, float32, grid, thin_product
from support.interface import cli, demos, figures

SMALLEST, LARGEST = 0.001, 2.0  # a scale is a divisor, and the image is 2 wide


class RelativeMLP:
    """f(x + g(G^i)) of Eq. 3, for features x (B, N, D) and each slot's relative grid G^i (B, K, N, 2):

        f = out(relu(hidden(norm(x + g(G^i)))))                             # (B, K, N, D)

    That is all that a first reading needs. Written so, it would be most of the model's cost: every layer runs for
    every slot, position and round. But only the ReLU and the norm's deviation s are not linear, and
    relu(W z / s + b) = relu(W z + s b) / s. So W meets x once an image, and `out` runs once a slot.
    """

    def __init__(self, x: Tensor, g: nn.Linear, norm: nn.LayerNorm, hidden: nn.Linear, out: nn.Linear) -> None:
        self.out, self.eps, dim = out, norm.eps, x.shape[-1]
        with float32(x):
            # Without its mean, the norm's input is z = x + slope G^i.
            x, slope = x + g.bias, g.weight - g.weight.mean(dim=0)          # (B, N, D), (D, 2)
            x, weight = x - x.mean(dim=-1, keepdim=True), hidden.weight * norm.weight
            # Its variance is a quadratic in G^i, with these coefficients.
            self.constant = x.square().mean(dim=-1)[:, None] + norm.eps     # (B, 1, N)
            self.linear, self.quadratic = (2 / dim * slope.T @ x.mT)[:, None], slope.T @ slope / dim
            self.from_grid = torch.cat([(weight @ slope).T, hidden(norm.bias)[None]])  # (3, H), for G^i and s
        self.from_x = F.linear(x, weight)[:, None]                          # (B, 1, N, H)

    def units(self, relative: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden units (B, K, N, H) times s, and s (B, K, N)."""
        with float32(points := relative.mT):                                # (B, K, 2, N)
            turned = thin_product(self.quadratic.expand(*points.shape[:2], 2, 2), points)
            variance = self.constant + (points * (self.linear + turned)).sum(dim=2)
            deviation = variance.clamp(min=self.eps).sqrt()
        code = torch.cat([points, deviation[:, :, None]], dim=2).mT         # (B, K, N, 3)
        return (self.from_x + thin_product(code, self.from_grid)).relu_(), deviation

    def dot(self, queries: Tensor, relative: Tensor) -> Tensor:
        """q . f at each position (B, K, N), by q . (W h + b) = (W^T q) . h + q . b"""
        units, deviation = self.units(relative)
        with float32(queries):
            moved, offset = queries @ self.out.weight, queries @ self.out.bias
        return thin_product(units, moved[..., None])[..., 0] / deviation + offset[..., None]

    def mean(self, weights: Tensor, relative: Tensor) -> Tensor:
        """The weighted mean of f (B, K, D). The weights sum to one, so mean(W h + b) = W mean(h) + b."""
        units, deviation = self.units(relative)
        pooled = thin_product((weights / deviation)[:, :, None], units)[:, :, 0]  # (B, K, H)
        with float32(pooled):
            return self.out(pooled.float())


class InvariantSlotAttention(nn.Module):
    points: Tensor

    def __init__(self, channels: int, size: int, dim: int, slots: int, iterations: int, hidden: int, *,
                 learn_frames: bool = True, use_scale: bool = True, reach: float = 5,
                 first_scale: float = 0.1) -> None:
        super().__init__()
        self.iterations, self.learn_frames, self.use_scale = iterations, learn_frames, use_scale
        self.reach, self.first_scale = reach, first_scale
        # Unlike Slot Attention's, these slots are learned one by one, which fixes K.
        self.first_slots = nn.Parameter(torch.randn(slots, dim))
        if learn_frames:
            self.first_positions = nn.Parameter(2 * torch.rand(slots, 2) - 1)
            if use_scale:
                self.first_scales = nn.Parameter(first_scale + 0.01 * torch.randn(slots, 2))
        self.norm = nn.LayerNorm(channels)
        self.key, self.value = nn.Linear(channels, dim), nn.Linear(channels, dim)  # k and v of Eq. 3
        self.code = nn.Linear(2, dim)                                              # g
        self.key_norm, self.value_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.hidden, self.out = nn.Linear(dim, hidden), nn.Linear(hidden, dim)     # f, one for both
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim))
        self.update = sa.SlotUpdate(dim, 128)
        # In memory all x come before all y, as sums along the positions are then several times faster.
        self.register_buffer("points", grid(size).T.contiguous().T, persistent=False)

    def relative(self, points: Tensor, slots: Slots) -> Tensor:
        """Points (N, 2) of the image, as each slot sees them: (B, K, N, 2)."""
        assert slots.position is not None
        # Eq. 3: G^i = (G - S^pos) / S^scale
        offset = points - slots.position[:, :, None]
        # Not in the equation: the released code divides by 5 scales (`reach`), so that a whole
        # object lies well inside [-1, 1].
        return offset if slots.scale is None else offset / (self.reach * slots.scale[:, :, None])

    def frame(self, attention: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """A slot's position and scale are the mean and the deviation of its attention. Both inputs are (B, K, N)."""
        with float32(weights):
            # Eq. 4: S^pos = sum_j w_j G_j,  S^scale = sqrt(sum_j (w_j + eps) (G_j - S^pos)^2 / sum_j (w_j + eps))
            position = thin_product(weights, self.points)                   # (B, K, 2)
            if not self.use_scale:
                return position, None
            squares = (self.points.T - position[..., None]).square()  # (B, K, 2, N)
            # The code adds eps to the attention before it is normalised, not to w. Only empty slots notice.
            share = (attention + sa.EPSILON)[:, :, None]                    # (B, K, 1, N)
            variance = (share * squares).sum(dim=-1) / share.sum(dim=-1)    # (B, K, 2)
            return position, variance.sqrt().clamp(SMALLEST, LARGEST)

    def start(self, noise: Tensor) -> Slots:
        """The slots before they have seen anything. `noise` is (B, K, D + 4)."""
        jitter, for_position, for_scale = noise.split([noise.shape[-1] - 4, 2, 2], dim=-1)
        scale = None
        if self.learn_frames:
            position = self.first_positions.clamp(-1, 1).expand_as(for_position)
        else:
            position = torch.erf(for_position / 2**0.5)                     # N(0, 1) becomes U(-1, 1)
        if self.use_scale:
            scale = self.first_scales if self.learn_frames else self.first_scale + 0.1 * for_scale
            scale = scale.clamp(SMALLEST, LARGEST).expand_as(for_scale)
        return Slots(self.first_slots + jitter, noise.new_empty(0), position, scale)

    def forward(self, features: Tensor, noise: Tensor) -> Slots:
        features = self.norm(features)                                      # (B, N, C)
        # Eq. 3: every slot has keys and values of its own, f(k(X) + g(G^i)) and f(v(X) + g(G^i)).
        # They hold the features, and where those lie in the slot's frame.
        keys = RelativeMLP(self.key(features), self.code, self.key_norm, self.hidden, self.out)
        values = RelativeMLP(self.value(features), self.code, self.value_norm, self.hidden, self.out)
        slots = self.start(noise)
        first = vectors = slots.vectors                                     # (B, K, D)

        # One pass more than there are updates: the last only finds the final slots' attention.
        for iteration in range(self.iterations + 1):
            if iteration == self.iterations - 1:
                # The bi-level trick (Jia et al. 2022): the value is unchanged, but the gradient
                # skips the early updates and goes straight to the learned first slots. It still
                # reaches the early passes through position and scale.
                vectors = vectors.detach() + (first - first.detach())

            relative = self.relative(self.points, slots)                    # (B, K, N, 2): G^i
            with float32(vectors):
                queries = self.query(vectors) * vectors.shape[-1] ** -0.5   # (B, K, D)
            attention, weights = compete(keys.dot(queries, relative))       # Eq. 1, (B, K, N)
            if iteration < self.iterations:
                vectors = self.update(vectors, values.mean(weights, relative))  # Eq. 2, (B, K, D)
            slots = Slots(vectors, attention, *self.frame(attention, weights))  # Eq. 4
        return slots

    def broadcast(self, slots: Slots, embedding: nn.Linear) -> Broadcast:
        """The decoder draws in the slot's frame too, so moving the frame moves the object."""
        return Broadcast(slots.vectors + embedding.bias, embedding.weight.T, partial(self.relative, slots=slots))


class ISA(nn.Module):
    def __init__(self, encoder: Encoder, attention: InvariantSlotAttention, decoder: Decoder,
                 dim: int, gain: float = 1) -> None:
        super().__init__()
        self.encoder, self.attention, self.decoder, self.gain = encoder, attention, decoder, gain
        self.decoder_code = nn.Linear(2, dim)

    def encode(self, image: Tensor, noise: Tensor) -> Slots:
        # No position embedding here: the features stay the same wherever the object is.
        return self.attention(self.encoder(image), noise)

    def decode(self, slots: Slots, where: Tensor | None = None) -> Drawing:
        out = self.decoder(self.attention.broadcast(slots, self.decoder_code), where)  # (B, K, P, 4)
        return Drawing(self.gain * out[..., 3], out[..., :3])


# ------------------------------------------------------------------------------------------------
# A demo: python isa.py


def pixel_error(model: SA | ISA, image: Tensor, noise: Tensor) -> Tensor:
    """The squared error of the reconstruction, on a sample of the pixels."""
    where = torch.randint(image[0, 0].numel(), (len(image), 192))           # (B, P)
    target = image.flatten(2).mT.take_along_dim(where[..., None], dim=1)    # (B, P, 3)
    return F.mse_loss(model.decode(model.encode(image, noise), where).image, target)


def demo(steps: int) -> Image.Image:
    """Train SA and ISA for a minute, then slide a piece across the image and draw its slot's 16 numbers."""
    images = demos.tetrominoes(pieces=1)
    plain = SA(Encoder(3, 16, 35, stride=2), sa.PixelDecoder(16, 32, 4, 35, 3, waves=0), dim=16, iterations=3, gain=3)
    attention = InvariantSlotAttention(16, 18, 16, slots=2, iterations=3, hidden=32, reach=1, first_scale=0.6)
    isa = ISA(Encoder(3, 16, 35, stride=2), attention, sa.PixelDecoder(16, 32, 4, 35, 3, waves=0), dim=16, gain=3)
    for image in demos.training(plain, images, steps):
        pixel_error(plain, image, torch.randn(len(image), 2, 16)).backward()
    for image in demos.training(isa, images, steps):
        pixel_error(isa, image, torch.zeros(len(image), 2, 16 + 4)).backward()

    # The piece moves by whole strides of the encoder, so it meets the same features in other places.
    top, left = images[0].sum(dim=0).nonzero().amin(dim=0).tolist()
    moving = torch.stack([images[0].roll((shift - top, shift - left), dims=(1, 2)) for shift in range(2, 17, 2)])
    rows = {"image": moving.permute(0, 2, 3, 1)}
    for name, model, noise in ("SA", plain, torch.randn(1, 2, 16)), ("ISA", isa, torch.zeros(1, 2, 16 + 4)):
        image = torch.cat([moving, images[:100]])  # the other pieces show how much a slot can vary
        slots = model.encode(image, noise.expand(len(image), -1, -1))
        weights = slots.attention / slots.attention.sum(dim=2, keepdim=True)             # (B, K, N)
        on_piece = (weights @ image[..., ::2, ::2].amax(dim=1).flatten(1)[..., None]).argmax(dim=1, keepdim=True)
        vectors, others = slots.vectors.take_along_dim(on_piece, dim=1)[:, 0].split([len(moving), 100])  # (B, D)
        change = vectors.var(dim=0).sum().sqrt() / others.var(dim=0).sum().sqrt()
        print(f"moving the piece changes {name}'s slot {change:.0%} as much as taking another scene does")
        standardised = (vectors - others.mean(dim=0)) / others.std(dim=0)
        rows[f"{name}'s slot"] = (0.5 + standardised / 4).view(-1, 4, 4, 1).expand(-1, -1, -1, 3)
    return figures.sheet([list(row) for row in rows.values()], [], list(rows))


if __name__ == "__main__":
    with cli.plain_errors():
        steps, path = demos.start("isa", demo.__doc__, 1000)
        figures.save(demo(steps), path)
