"""Slot Attention (Locatello et al. 2020): an image becomes a few vectors, one for each object.

A CNN turns the image into a grid of features. K vectors, the slots, then compete for those
features over a few rounds of attention. A decoder draws each slot alone, as a picture and a
mask, and the pictures are blended. The only loss is that the blend looks like the image. Objects
emerge because a slot is too small to hold a scene and just large enough to hold one thing.

    image -> CNN -> features --+--> attention -> slots -> decoder -> K masks, K textures -> blend
                               |       ^           |
              sampled slots ---+       +-- 3 times-+

    python slot_attention.py                              a one-minute demo of the competition
    python disa.py --dataset tetrominoes --model sa       the model, trained and scored

Shapes:  B images   K slots   D numbers a slot   C channels   N feature positions   P pixels
Equation numbers are those of the DISA paper (Majellaro et al. 2025), section 2.1.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from support.interface import cli, demos, figures

EPSILON = 1e-8  # keeps a slot that won no position from dividing by zero


def float32(x: Tensor) -> torch.autocast:
    """A block that mixed precision leaves alone: bf16 keeps 3 digits, too few for a position."""
    return torch.autocast(x.device.type, enabled=False)


def grid(size: int) -> Tensor:
    """The (x, y) of every cell of a square, row by row, from -1 to 1."""
    line = torch.linspace(-1, 1, size)
    return torch.stack(torch.meshgrid(line, line, indexing="xy"), dim=-1).flatten(0, 1)  # (N, 2)


def thin_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, where one side is only a few numbers long. Matrix units idle on that, and a compiler can fuse a sum."""
    return (a[..., None] * b[..., None, :, :]).sum(dim=-2) if torch.compiler.is_compiling() else a @ b


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(inputs), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


# ------------------------------------------------------------------------------------------------
# The algorithm


def compete(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Who owns each position, and how each slot weighs the positions. All are (B, K, N)."""
    # Eq. 1 (L2C's Eq. 2): softmax over the SLOTS, not the positions. This is the whole trick: a
    # position's attention sums to one, so slots must compete to explain it.
    attention = logits.float().softmax(dim=1) + EPSILON
    # Eq. 2: a weighted mean rather than a sum, so a large object makes no larger update.
    return attention, attention / attention.sum(dim=2, keepdim=True)


class SlotUpdate(nn.Module):
    """A GRU cell decides how much of each slot to overwrite; a residual MLP then refines it."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.from_update = nn.Linear(dim, 3 * dim)  # nn.GRUCell written out, so that it compiles
        self.from_slot = nn.Linear(dim, 3 * dim)
        self.mlp = mlp(dim, hidden, dim)

    def forward(self, slots: Tensor, update: Tensor) -> Tensor:
        with float32(slots):  # K vectors cost nothing, and rounding would pile up over the rounds
            reset_u, keep_u, new_u = self.from_update(update.float()).chunk(3, dim=-1)
            reset_s, keep_s, new_s = self.from_slot(slots).chunk(3, dim=-1)
            proposal = torch.tanh(new_u + torch.sigmoid(reset_u + reset_s) * new_s)
            slots = torch.lerp(proposal, slots, torch.sigmoid(keep_u + keep_s))
            return slots + self.mlp(slots)                                  # (B, K, D)


class SlotAttention(nn.Module):
    def __init__(self, channels: int, dim: int, iterations: int, hidden: int = 128,
                 bias: bool = True, implicit: bool = False) -> None:
        super().__init__()
        self.iterations, self.implicit = iterations, implicit
        # Every slot starts from the same Gaussian, so none has a role of its own and K may change
        # after training. Storing the deviation's logarithm keeps the deviation positive.
        self.mean = nn.Parameter(torch.randn(1, 1, dim))
        self.log_deviation = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, 1, dim)))
        self.norm = nn.LayerNorm(channels)
        self.key = nn.Linear(channels, dim, bias)
        self.value = nn.Linear(channels, dim, bias)
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias))
        self.update = SlotUpdate(dim, hidden)

    def forward(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Features (B, N, C) and N(0, 1) noise (B, K, D) give the slots and their last attention."""
        features = self.norm(features)
        keys, values = self.key(features), self.value(features)             # (B, N, D)

        def refine(slots: Tensor) -> tuple[Tensor, Tensor]:
            queries = self.query(slots) * slots.shape[-1] ** -0.5           # (B, K, D)
            attention, weights = compete(queries @ keys.mT)                 # (B, K, N)
            # L2C's Eq. 3: S <- GRU(S, the weighted mean of the values)
            return self.update(slots, weights @ values), attention          # (B, K, D)

        # With the implicit gradient (Chang et al. 2022; L2C uses it) the slots count as a fixed
        # point, and only the last round is differentiated. The Gaussian then never learns.
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.implicit):
            slots = self.mean + self.log_deviation.exp() * noise            # (B, K, D)
            for _ in range(self.iterations - 1):
                slots, _attention = refine(slots)
        # Adding zero gives the Gaussian a gradient of zero, not none: several GPUs wait for each one.
        return refine(slots + 0 * (self.mean + self.log_deviation) if self.implicit else slots)


# ------------------------------------------------------------------------------------------------
# From pixels to features


class Encoder(nn.Module):
    """Four convolutions. A feature sees only its neighbourhood: grouping is left to the slots."""

    def __init__(self, inputs: int, channels: int, size: int, stride: int = 1, kernel: int = 5) -> None:
        super().__init__()
        self.channels, self.size = channels, -(-size // stride)             # N = size x size
        self.layers = nn.Sequential(nn.Conv2d(inputs, channels, 5, stride, padding=2), nn.ReLU(inplace=True))
        for _ in range(3):
            self.layers.extend([nn.Conv2d(channels, channels, kernel, padding=kernel // 2), nn.ReLU(inplace=True)])

    def forward(self, image: Tensor) -> Tensor:
        features = self.layers(image)                                       # (B, C, size, size)
        return features.permute(0, 2, 3, 1).flatten(1, 2)                   # (B, N, C)


class PositionEmbedding(nn.Module):
    """Attention sees a set, so each feature is told where it is: by its distance to each border."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(4, dim)

    def forward(self, points: Tensor) -> Tensor:
        ramps = (points.flip(-1) + 1) / 2                                   # (N, 2): y, x in [0, 1]
        with float32(points):
            return self.linear(torch.cat([ramps, 1 - ramps], dim=-1))       # (N, dim)


# ------------------------------------------------------------------------------------------------
# From slots to pixels


class Broadcast(NamedTuple):
    """A broadcast decoder's input (Watters et al. 2019): each slot, copied to every point and told where that is."""

    vector: Tensor                      # (B, K, D)
    slope: Tensor                       # (2, D), of a linear position embedding
    locate: Callable[[Tensor], Tensor]  # the identity here; in isa.py it moves points to each slot's own frame

    def at(self, points: Tensor) -> Tensor:
        """The definition. It is large and only affine, so each decoder's `first_layer` gets by without building it."""
        return self.vector[:, :, None] + self.locate(points) @ self.slope   # (B, K, P, D)


class ConvDecoder(nn.Module):
    """The papers' decoder: 5x5 layers, of which the first `doublings` double the resolution."""

    planes: Tensor
    corners: Tensor

    def __init__(self, dim: int, channels: int, outputs: int, size: int, depth: int, doublings: int) -> None:
        super().__init__()

        def layer(a: int, b: int, kernel: int, double: bool) -> nn.Conv2d | nn.ConvTranspose2d:
            if double:
                return nn.ConvTranspose2d(a, b, kernel, 2, kernel // 2, output_padding=1)
            # The released layers are all transposed. At stride 1 that is an ordinary convolution,
            # which runs faster, but PyTorch starts it from a bound set by its OUTPUT channels.
            # Without this the mask head would start 6 to 8 times smaller.
            conv = nn.Conv2d(a, b, kernel, padding=kernel // 2)
            for parameter in conv.parameters():
                nn.init.uniform_(parameter, -(b**-0.5) / kernel, b**-0.5 / kernel)
            return conv

        self.first = layer(dim, channels, 5, doublings > 0)
        self.rest = nn.Sequential(nn.ReLU(inplace=True))
        for index in range(1, depth):
            self.rest.extend([layer(channels, channels, 5, index < doublings), nn.ReLU(inplace=True)])
        self.rest.append(layer(channels, outputs, 3, False))

        # For `first_layer`: the three planes 1, x and y, each shifted by each of the kernel's 25 taps.
        side = size >> doublings
        planes = F.pad(grid(side), (1, 0), value=1).T.reshape(3, 1, side, side)
        taps = torch.eye(25).view(25, 1, 5, 5)
        shifted = (F.conv_transpose2d(planes, taps.transpose(0, 1), None, 2, 2, 1) if doublings
                   else F.conv2d(planes, taps, padding=2))                  # (3, 25, side', side')
        self.register_buffer("planes", shifted.flatten(0, 1).permute(1, 2, 0).contiguous(), persistent=False)
        self.register_buffer("corners", torch.tensor([[0.0, 0], [1, 0], [0, 1]]), persistent=False)

    def forward(self, canvas: Broadcast, where: Tensor | None = None) -> Tensor:
        """(B, K, P, outputs), at all pixels or at those in `where` (B, P). Each slot is decoded on its own."""
        x = self.rest[1:](self.first_layer(canvas))                         # (B K, outputs, H, W)
        x = x.permute(0, 2, 3, 1).flatten(1, 2).unflatten(0, canvas.vector.shape[:2])
        return (x if where is None else x.take_along_dim(where[:, None, :, None], dim=2)).float()

    def first_layer(self, canvas: Broadcast) -> Tensor:
        """relu(self.first(canvas.at(grid))). A first reading can skip how.

        The canvas is a weighted sum of the three planes 1, x and y. So the convolution needs only its
        response to those planes: 75 products an output instead of 25 D.
        """
        vector, slope, locate = canvas
        with float32(vector):
            # Three points fix an affine function: its value at the origin, and a step along x and y.
            origin, steps = (locate(self.corners) @ slope).expand(*vector.shape[:2], 3, -1).split([1, 2], dim=2)
            weights = torch.cat([vector[:, :, None] + origin, steps - origin], dim=2)      # (B, K, 3, D)
        # Mixing the layer's kernel by those weights gives each slot a small kernel of its own.
        equation = "bkpd,dct->bkptc" if self.first.transposed else "bkpd,cdt->bkptc"
        kernel = torch.einsum(equation, weights, self.first.weight.flatten(2))             # (B, K, 3, 25, C)
        kernel = kernel.flatten(0, 1).flatten(1, 2)                                        # (B K, 75, C)
        assert self.first.bias is not None
        x = torch.baddbmm(self.first.bias, self.planes.flatten(0, 1).expand(len(kernel), -1, -1), kernel)
        # The first ReLU comes before the reshape, because working in place on a view costs a copy.
        return self.rest[0](x).unflatten(1, self.planes.shape[:2]).permute(0, 3, 1, 2)     # (B K, C, side', side')


class PixelDecoder(nn.Module):
    """The `quick` preset's decoder: an MLP that draws each pixel on its own.

    Its layers cost 25 times less than 5x5 ones, and training may draw just a sample of the pixels.
    An MLP of plain coordinates learns only smooth things, which suits a mask. For fine texture it
    also gets Fourier features (Tancik et al. 2020): `waves` sines and cosines of the coordinates, at
    random frequencies of about `band`.
    """

    pixels: Tensor
    frequencies: Tensor

    def __init__(self, dim: int, channels: int, outputs: int, size: int, depth: int,
                 waves: int, band: float = 3) -> None:
        super().__init__()
        self.from_slot = nn.Linear(dim, channels)
        self.from_point = nn.Linear(2 + 2 * waves, channels, bias=False)
        self.rest = nn.Sequential()
        for index in range(1, depth + 1):
            self.rest.append(nn.ReLU(inplace=index > 1))
            self.rest.append(nn.Linear(channels, channels if index < depth else outputs))
        self.register_buffer("pixels", grid(size), persistent=False)
        self.register_buffer("frequencies", band * torch.randn(2, waves))

    def forward(self, canvas: Broadcast, where: Tensor | None = None) -> Tensor:
        x = self.first_layer(canvas, self.pixels if where is None else self.pixels[where][:, None])  # (B, K, P, C)
        return self.rest(x.flatten(0, 2)).unflatten(0, x.shape[:3]).float()

    def first_layer(self, canvas: Broadcast, pixels: Tensor) -> Tensor:
        """from_slot(canvas.at(pixels)) + from_point(the points and their Fourier features)."""
        vector, slope, locate = canvas
        with float32(vector):
            points = locate(pixels)                                                         # (B, K, P, 2)
            phases = thin_product(points, self.frequencies)                                 # (B, K, P, waves)
            code = torch.cat([points, phases.sin(), phases.cos()], dim=-1)
            # W (vector + point @ slope) = W vector + (W slope) point: W runs once a slot, not a pixel.
            weight = self.from_point.weight + F.pad(self.from_slot.weight @ slope.T, (0, 2 * phases.shape[-1]))
            shift = self.from_slot(vector)[:, :, None]                                      # (B, K, 1, C)
        x = F.linear(code, weight)
        return x + shift.to(x.dtype)


Decoder = ConvDecoder | PixelDecoder


class Drawing(NamedTuple):
    """What the slots drew, each on its own."""

    logits: Tensor    # (B, K, P)
    textures: Tensor  # (B, K, P, 3)

    @property
    def masks(self) -> Tensor:
        """The slots compete a second time, now for pixels. These masks are the ones that are scored."""
        return self.logits.softmax(dim=1)                                   # (B, K, P)

    @property
    def image(self) -> Tensor:
        return (self.masks[..., None] * self.textures).sum(dim=1)           # (B, P, 3)


# ------------------------------------------------------------------------------------------------
# The autoencoder


class Slots(NamedTuple):
    """An encoded image. Edit any part and decode it again."""

    vectors: Tensor                 # (B, K, D)
    attention: Tensor               # (B, K, N)
    position: Tensor | None = None  # (B, K, 2), from isa.py on
    scale: Tensor | None = None     # (B, K, 2)

    def towards(self, end: Slots, share: float) -> Slots:
        return Slots._make(None if a is None or b is None else a.lerp(b, share) for a, b in zip(self, end, strict=True))


class SA(nn.Module):
    points: Tensor

    def __init__(self, encoder: Encoder, decoder: Decoder, dim: int, iterations: int, gain: float = 1) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.gain = gain  # on the masks' logits: 1 in the papers; more lets a short run reach hard masks
        self.encoder_code, self.decoder_code = PositionEmbedding(encoder.channels), PositionEmbedding(dim)
        self.mlp = mlp(encoder.channels, encoder.channels, encoder.channels)[1:]  # its norm is below
        self.attention = SlotAttention(encoder.channels, dim, iterations)
        self.register_buffer("points", grid(encoder.size), persistent=False)

    def encode(self, image: Tensor, noise: Tensor) -> Slots:
        features = self.encoder(image) + self.encoder_code(self.points)     # (B, N, C)
        # The released code normalises over positions and channels together, with no parameters.
        features = self.mlp(F.layer_norm(features, features.shape[1:]))
        return Slots(*self.attention(features, noise))

    def decode(self, slots: Slots, where: Tensor | None = None) -> Drawing:
        # The position embedding is affine in (x, y): read off its value at the origin, and its slope.
        origin = self.decoder_code(slots.vectors.new_zeros(1, 2))           # (1, D)
        slope = self.decoder_code(torch.eye(2, device=origin.device)) - origin  # (2, D)
        canvas = Broadcast(slots.vectors + origin, slope, lambda points: points)
        out = self.decoder(canvas, where)                                   # (B, K, P, 4): a colour and a logit
        return Drawing(self.gain * out[..., 3], out[..., :3])


# ------------------------------------------------------------------------------------------------
# A demo: python slot_attention.py


def demo(steps: int) -> Image.Image:
    """Draw how three slots, one colour each, divide a scene round by round.

    So that a minute is enough, a feature is one lit pixel (x, y, r, g, b), and a slot draws just one such pixel.
    """
    images = demos.tetrominoes(pieces=3)
    lit = images.amax(dim=1).flatten(1) > 0                                 # (B, P), 300 in each scene
    pixels = torch.cat([grid(35).expand(len(images), -1, -1), images.sign().flatten(2).mT], dim=2)
    scenes = pixels[lit].view(-1, 300, 5)                                   # (B, N, 5)
    embed, attention, draw = mlp(5, 32, 32)[1:], SlotAttention(32, 32, iterations=4), mlp(32, 64, 5)

    for scene in demos.training(nn.ModuleList([embed, attention, draw]), scenes, steps):
        slots, _ = attention(embed(scene), torch.randn(len(scene), 3, 32))  # (B, K, D)
        error = (draw(slots)[:, :, None] - scene[:, None]).square().sum(dim=3)  # (B, K, N)
        error.amin(dim=1).mean().backward()  # each pixel asks only that some slot come close to it

    columns, noise = {"image": images[:4].permute(0, 2, 3, 1)}, torch.randn(4, 3, 32)
    for rounds in range(1, 6):  # the same weights serve every round, so there may be more than in training
        attention.iterations, picture = rounds, torch.zeros(4, 35 * 35, 3)
        picture[lit[:4]] = attention(embed(scenes[:4]), noise)[1].mT.flatten(0, 1) @ figures.PALETTE[1:4]
        columns[f"round {rounds}"] = picture.view(4, 35, 35, 3)
    return figures.by_column(columns)


if __name__ == "__main__":
    with cli.plain_errors():
        steps, path = demos.start("slot_attention", demo.__doc__, 2000)
        figures.save(demo(steps), path)
