"""The expensive operations of an update, with explicit gradients that save passes over memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.adamw import adamw

_ADAMW_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.98, "eps": 1e-8, "weight_decay": 0.05}
_ADAMW_OPTIONS |= {"fused": True, "amsgrad": False, "maximize": False}
_WARM_UP_SHARE = 0.1  # of the updates


def pool_by_recency(
    sums: Tensor, squares: Tensor, decays: Tensor, batch_sizes: list[int]
) -> Tensor:
    """Compute z = Σ rᵃᵍᵉ w x / √(Σ rᵃᵍᵉ w²) after every basket, for each decay r.

    Args:
        sums: Σ w x of each basket in the packed order, of shape (basket_count, width).
        squares: Σ w², of shape (basket_count, 1).
        decays: Shape (decay_count,).
        batch_sizes: As in `Windows`.

    Returns:
        Shape (basket_count, decay_count, width).
    """
    scales = _compute_decayed_sums(squares, decays[:, None], batch_sizes).rsqrt()
    pooled: Tensor = _PoolByRecency.apply(sums, scales, decays[:, None], batch_sizes)
    return pooled


def _compute_decayed_sums(values: Tensor, decays: Tensor, batch_sizes: list[int]) -> Tensor:
    sums = values[:, None].repeat(1, len(decays), 1)
    steps = torch.split(sums, batch_sizes)
    for previous, current, size in zip(steps, steps[1:], batch_sizes[1:], strict=False):
        current.addcmul_(previous[:size], decays)
    return sums


class _PoolByRecency(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, values: Tensor, scales: Tensor, decays: Tensor, batch_sizes: list[int]
    ) -> Tensor:
        context.saved = scales, decays, batch_sizes
        return _compute_decayed_sums(values, decays, batch_sizes).mul_(scales)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scales, decays, batch_sizes = context.saved
        gradient = gradient * scales
        steps = torch.split(gradient, batch_sizes)
        for step in range(len(batch_sizes) - 1, 0, -1):
            steps[step - 1][: batch_sizes[step]].addcmul_(steps[step], decays)
        return gradient.sum(1), None, None, None


def compute_exp_sum(
    users: Tensor, items: Tensor, weights: Tensor, pair_weights: Tensor, precision: torch.dtype
) -> Tensor:
    """Return Σⱼ pair_weightsᵢⱼ weightsⱼ exp(usersᵢᵀitemsⱼ) for each user i.

    No maximum is subtracted, so the products must be bounded, as a cosine over a temperature is.
    """
    exp_sum: Tensor = _ExpSum.apply(users, items, weights, pair_weights, precision)
    return exp_sum


class _ExpSum(torch.autograd.Function):
    """The sums and both gradients are products with one matrix of exponentials."""

    @staticmethod
    def forward(
        context: Any,
        users: Tensor,
        items: Tensor,
        weights: Tensor,
        pair_weights: Tensor,
        precision: torch.dtype,
    ) -> Tensor:
        terms = (users.to(precision) @ items.to(precision).T).exp_().mul_(pair_weights)
        sums = (terms @ _append_weights(items, weights, precision)).to(users.dtype)
        context.saved = users, weights, terms, sums
        return sums[:, users.shape[1]]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        users, weights, terms, sums = context.saved
        width = users.shape[1]
        item_gradients = (_append_weights(users, gradient, terms.dtype).T @ terms).T.to(users.dtype)
        return (
            sums[:, :width] * gradient[:, None],
            item_gradients[:, :width] * weights[:, None],
            item_gradients[:, width],
            None,
            None,
        )


def _append_weights(vectors: Tensor, weights: Tensor, precision: torch.dtype) -> Tensor:
    """Return `vectors` × `weights`, followed by 16 columns of `weights` for memory alignment."""
    return pad(vectors.to(precision), (0, 16), value=1).mul_(weights.to(precision)[:, None])


class Dropout:
    """Dropout that slices its masks from one precomputed mask, which is faster than torch's."""

    def __init__(self, rate: float, random: np.random.Generator) -> None:
        self.rate, self.random, self.mask = rate, random, torch.empty(0)

    def __call__(self, values: Tensor) -> Tensor:
        if 2 * len(self.mask) < 3 * values.numel():
            is_kept = self.random.random(3 * values.numel(), np.float32) >= self.rate
            self.mask = values.new_tensor(is_kept) / (1 - self.rate)
        start = self.random.integers(len(self.mask) - values.numel())
        return values * self.mask[start : start + values.numel()].view_as(values)


def compute_learning_rate_multiplier(step: int, update_count: int) -> float:
    """Return the schedule's value at `step`: a linear warm-up to 1, then a linear decay."""
    warm_up = step / (_WARM_UP_SHARE * update_count)
    decay = (update_count + 1 - step) / ((1 - _WARM_UP_SHARE) * update_count)
    return min(warm_up, decay, 1)


class AdamW:
    """Calls torch's fused kernel. `torch.optim.AdamW` imports torch's compiler, which is slow."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.moments = [
            (torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(())) for each in weights
        ]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the weights, and clear their gradients."""
        for weight, (mean, square, steps) in zip(self.weights, self.moments, strict=True):
            if weight.grad is not None:
                moments = [mean], [square]
                adamw(
                    [weight],
                    [weight.grad],
                    *moments,
                    [],
                    [steps],
                    lr=learning_rate,
                    **_ADAMW_OPTIONS,
                )
                weight.grad = None
