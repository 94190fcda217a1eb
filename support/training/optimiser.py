"""Adam, as in both papers, and Muon, which the `quick` presets use for their weight matrices."""

from typing import Any

import torch
from torch import Tensor, nn


class MuonAndAdam(torch.optim.Optimizer):
    """Adam for the first group. The others get Muon: momentum whose singular values are all set to about one.

    Rare directions then learn as fast as common ones (Jordan et al. 2024). `torch.optim.Muon` takes no
    convolutions and treats one matrix at a time; here each group holds matrices of like size, done as one batch.
    """

    _step_supports_amp_scaling = True  # the fp16 loss scaler then hands over its verdict, and the host need not wait

    def __init__(
        self, adam: torch.optim.Adam, batches: list[list[Tensor]], lr: float, decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__([*adam.param_groups, *({"params": batch, "lr": lr} for batch in batches)], {})
        self.adam, self.dtype = adam, dtype
        self.decay = decay  # steps of a fixed size make the weights wander ever further from zero

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        overflow = getattr(self, "found_inf", None)
        vars(self.adam).update(param_groups=self.param_groups[:1], state=self.state, found_inf=overflow)
        self.adam.step()
        for group in self.param_groups[1:]:
            weights = group["params"]
            gradients = [wide(w.grad) for w in weights]
            state = self.state[weights[0]]
            shape = len(weights), *(max(sides) for sides in zip(*(g.shape for g in gradients), strict=True))
            gradient = gradients[0].new_zeros(shape)  # rows and columns of zeros change no singular vector
            corners = [padded[: len(g), : g.shape[1]] for padded, g in zip(gradient, gradients, strict=True)]
            torch._foreach_copy_(corners, gradients)
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            if overflow is not None:
                gradient.nan_to_num_(0, 0, 0)
            with torch.autocast(gradient.device.type, self.dtype, self.dtype != torch.float32):
                gradient.copy_(orthogonalise(gradient.lerp(state["momentum"].lerp_(gradient, 0.05), 0.95)))
            if self.decay:
                torch._foreach_mul_(weights, 1 - group["lr"] * self.decay)
            for weight, update in zip(weights, corners, strict=True):
                rate = group["lr"] * 0.2 * update.shape[1] ** 0.5  # steps about as large as Adam's
                weight.sub_((update if len(update) == len(weight) else update.T).reshape(weight.shape), alpha=rate)


def wide(weight: Tensor) -> Tensor:
    """As a matrix with no more rows than columns."""
    matrix = weight.flatten(1)
    return matrix.T if len(matrix) > matrix.shape[1] else matrix


def orthogonalise(x: Tensor) -> Tensor:
    """Five rounds of a polynomial that keeps the singular vectors and drives each value towards 1."""
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def adam(
    model: nn.Module, lr: float, beta2: float, muon_lr: float, decay: float = 0, dtype: torch.dtype = torch.float32
) -> torch.optim.Optimizer:
    """PyTorch's Adam. With a `muon_lr`, Muon takes the layers' matrices. Thin ones and all else stay with Adam."""
    matrices: dict[tuple[int, int], list[Tensor]] = {}
    rest = []
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        rows, columns = sorted((len(weight), weight[0].numel()))
        if muon_lr and name.endswith("weight") and rows >= 16:
            # Matrices of like size share a batch, so little is padding. Checkpoints hold the momentum
            # batch by batch, so unfinished runs depend on these two numbers.
            matrices.setdefault((-(-rows // 32), -(-columns // 160)), []).append(weight)
        else:
            rest.append(weight)
    plain = torch.optim.Adam(rest, lr, betas=(0.9, beta2), fused=True)
    optimiser = MuonAndAdam(plain, list(matrices.values()), muon_lr, decay, dtype) if matrices else plain
    for group in optimiser.param_groups:
        group["peak_lr"] = group["lr"]
    return optimiser


def learned(*optimisers: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for optimiser in optimisers for group in optimiser.param_groups for weight in group["params"]]
