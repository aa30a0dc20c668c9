"""Steps that are whitened along every axis of a weight, and that find their own length.

With BatchNormalization folded, a layer's inputs are far from centred or white, so a step that is
short enough for their strongest direction does nothing in the others. Here each axis of a weight's
gradient is multiplied by an inverse root of its covariance, as in Shampoo (Gupta et al., 2018).

Noise in steps `rate · P g` adds `rate · E[gᵀPg] / 4` to the loss, whatever the curvature. The rate
is set so that this is a fixed share of the loss, which makes it Polyak's step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from onnxprune.recovery.network import Tensors

POWER = 0.5
DAMPING = 0.1
FLOOR = 0.01
MOMENTUM = 0.7
MEMORY = 0.98
LONGEST_AXIS = 2048
# An axis is only scaled if one gradient holds too few vectors along it to tell their covariance.
FEWEST_VECTORS_PER_POSITION = 0.1
LARGEST_OUTLIER = 3.0
TINY = 1e-30


class Optimiser:
    def __init__(
        self, parameters: Tensors, masks: Tensors, paces: Mapping[str, float], low_precision: bool
    ) -> None:
        """`paces` lengthen or shorten some parameters' steps against the others'."""
        self.parameters, self.masks, self.paces = parameters, masks, paces
        self.dtype = torch.bfloat16 if low_precision else torch.float32
        self.state: Tensors = {"size": torch.zeros(2)}
        for name, weight in parameters.items():
            self.state[f"velocity {name}"] = torch.zeros_like(weight)
            shape = _folded(weight).shape
            for axis, length in enumerate(shape):
                vectors = weight.numel() / length
                full = length <= LONGEST_AXIS and vectors >= FEWEST_VECTORS_PER_POSITION * length
                size = (length, length) if full and len(shape) > 1 else (length,)
                self.state[f"covariance {axis} {name}"] = weight.new_zeros(size)
                self.state[f"root {axis} {name}"] = weight.new_zeros(size)

    @torch.no_grad()
    def observe(self, gradients: Tensors) -> None:
        for name, gradient in gradients.items():
            folded = self._masked(name, gradient)
            for axis in range(folded.ndim):
                rows = folded.movedim(axis, 0).reshape(folded.shape[axis], -1)
                covariance = self.state[f"covariance {axis} {name}"]
                # Products rounded to bfloat16 would drown the weak directions.
                new = rows @ rows.T if covariance.ndim == 2 else rows.square().sum(1)
                covariance.lerp_(new, 1 - MEMORY)

    @torch.no_grad()
    def refresh(self) -> None:
        for name, weight in self.parameters.items():
            rank = _folded(weight).ndim
            for axis in range(rank):
                covariance = self.state[f"covariance {axis} {name}"]
                diagonal = covariance.diagonal() if covariance.ndim == 2 else covariance
                root = _inverse_root(covariance / (diagonal.mean() + TINY))
                if axis == 0:
                    size = weight.square().mean().clamp(min=1e-6)
                    energy = diagonal.sum() / weight.numel()
                    root *= (size ** (1 - POWER) / (energy + TINY) ** POWER) * (energy > 0)
                    root *= self.paces.get(name, 1.0)
                self.state[f"root {axis} {name}"] = root
        self.state["size"][1] = 0

    @torch.no_grad()
    def step(self, gradients: Tensors, gain: float) -> None:
        """`gain` is the fall in loss that a typical step promises to first order."""
        steps = {name: self._whitened(name, gradient) for name, gradient in gradients.items()}
        size = float(sum((steps[name] * gradients[name]).sum() for name in steps))
        if not 0 < size < float("inf"):
            return
        usual, count = self.state["size"].tolist()
        clipped = min(size, LARGEST_OUTLIER * usual) if count else size
        usual += (clipped - usual) * max(1 / (count + 1), 1 - MEMORY)
        self.state["size"] = torch.tensor([usual, count + 1])
        rate = gain / usual * (clipped / size) ** 0.5
        for name, step in steps.items():
            velocity = self.state[f"velocity {name}"]
            velocity.mul_(MOMENTUM).add_(step, alpha=rate * (1 - MOMENTUM))
            self.parameters[name].sub_(velocity)

    def forget(self) -> None:
        """Drop what was gathered from weights that are being abandoned."""
        for key, values in self.state.items():
            if not key.startswith("root"):
                values.zero_()

    def _masked(self, name: str, gradient: Tensor) -> Tensor:
        return _folded(gradient * self.masks[name] if name in self.masks else gradient)

    def _whitened(self, name: str, gradient: Tensor) -> Tensor:
        step = self._masked(name, gradient)
        # Each product moves the first axis to the end, so the axes end up as they began.
        for axis in range(step.ndim):
            root, rows = self.state[f"root {axis} {name}"], step.reshape(len(step), -1).T
            moved = rows.to(self.dtype) @ root.to(self.dtype) if root.ndim == 2 else rows * root
            step = moved.reshape(*step.shape[1:], -1)
        step = _unfolded(step, gradient).float()
        return step * self.masks[name] if name in self.masks else step


def _folded(weight: Tensor) -> Tensor:
    """As [filters, kernel positions, inputs], without the axes of length 1."""
    if weight.ndim > 2:
        weight = weight.flatten(2).transpose(1, 2)
    return torch.atleast_1d(weight.squeeze())


def _unfolded(folded: Tensor, like: Tensor) -> Tensor:
    if like.ndim <= 2:
        return folded.reshape(like.shape)
    return folded.reshape(len(like), *like.shape[2:], like.shape[1]).movedim(-1, 1)


def _inverse_root(covariance: Tensor) -> Tensor:
    """Of a covariance, or its diagonal, whose mean variance is 1."""
    if covariance.ndim == 1:
        return (covariance + FLOOR) ** -POWER
    spread = (covariance.diagonal() + FLOOR).sqrt()
    correlation = covariance / spread / spread[:, None]
    correlation.diagonal().fill_(1 + DAMPING)
    values, vectors = torch.linalg.eigh(correlation)
    half = vectors * values.clamp(min=DAMPING) ** (-POWER / 2) * spread[:, None] ** -POWER
    return half @ half.T
