"""Adam, as in both papers, and Muon, which the `quick` presets use for their weight matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.Optimizer):
    """Momentum whose singular values are all set to about one (Jordan et al. 2024).

    Rare directions then learn as fast as common ones. `torch.optim.Muon` takes no convolutions and
    treats one matrix at a time; here each group holds matrices of one shape and is done as a batch.
    """

    # Tells the fp16 loss scaler not to make the host wait for its verdict: overflows arrive here as zeros.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            weights = group["params"]
            gradient = torch.stack([w.grad.reshape(len(w), -1) for w in weights])  # (matrices, out, in)
            rate = group["lr"] * 0.2 * max(gradient.shape[1:]) ** 0.5  # steps about as large as Adam's
            state = self.state[weights[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradient)
            update = orthogonalise(gradient.lerp(state["momentum"].lerp_(gradient, 0.05), 0.95)).float() * rate
            torch._foreach_sub_(weights, [u.reshape(w.shape) for u, w in zip(update, weights, strict=True)])


def orthogonalise(x: Tensor) -> Tensor:
    """Five rounds of a polynomial that keeps the singular vectors and drives each value towards 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        square = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def build(model: nn.Module, lr: float, muon_lr: float, beta2: float) -> list[torch.optim.Optimizer]:
    """With a `muon_lr`, Muon takes the layers' matrices. Thin ones and all else stay with Adam."""
    matrices: dict[tuple[int, int], list[Tensor]] = {}
    rest = []
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        shape = (len(weight), weight[0].numel())
        if muon_lr and name.endswith("weight") and min(shape) >= 16:
            matrices.setdefault(shape, []).append(weight)
        else:
            rest.append(weight)
    optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(rest, lr, betas=(0.9, beta2), fused=True)]
    if matrices:
        optimisers.append(Muon([{"params": group} for group in matrices.values()], {"lr": muon_lr}))
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["peak_lr"] = group["lr"]
    return optimisers
