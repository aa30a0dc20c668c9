"""How far a model's answers are from its teacher's, in the task's terms.

These are the divergences whose curvature `evaluation.damage` measures, over the same fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnxprune import tuning
from onnxprune.evaluation.damage import Damage
from onnxprune.evaluation.layout import Field, Head, Task
from onnxprune.evaluation.masks import inside_boxes
from onnxprune.evaluation.object_damage import (
    box_shares,
    curvatures,
    overlap_weight,
)
from onnxprune.evaluation.pieces import pieces_of
from onnxprune.recovery.network import Tensors

TINY = 1e-6
TEMPERATURE = 2.0
# Of each head's rows, those that either model scores highest. The rest are background to both.
MOST_ROWS = 1024
MOST_MASKS = 16
# Once an error has lost this much of an object's overlap, it grows only by its logarithm.
LOST_OVERLAP = 0.5
NO_LABEL = -1


@dataclass(frozen=True)
class TaskLoss:
    task: Task
    names: Sequence[str]
    """The tensors that hold the answers."""
    classes: Sequence[int] | None = None
    label_weight: float = 0.0
    class_weights: Sequence[float] | None = None
    """Of a detector's objects, as in `Damage`."""
    logit_gain: float = 1.0
    """On the student's competing scores."""

    def __call__(self, mine: Tensors, theirs: Tensors, labels: Tensor | None = None) -> Tensor:
        damage = Damage(self.task, self.classes)
        if self.task.kind == "detection":
            heads = damage.heads({name: _array(theirs[name]) for name in self.names})
            fields = damage.fields_of(heads)
            terms = [self._detections(heads, mine, theirs)] if heads else []
        else:
            fields = [
                f for f in self.task.parts if f.output in self.names and f.encoding != "plain"
            ]
            terms = [self._scores(part, mine, theirs, labels) for part in fields]
        for name in damage.unweighed(self.names, fields):
            for piece in pieces_of(self.task, name, theirs[name].shape):
                index = piece if piece is ... else torch.tensor(piece, device=theirs[name].device)
                terms.append(relative_error(mine[name][index], theirs[name][index]))
        return torch.stack(terms).sum()

    def _scores(self, part: Field, mine: Tensors, theirs: Tensors, labels: Tensor | None) -> Tensor:
        found, true = _read(part, mine), _read(part, theirs)
        if part.encoding == "probability" and part.width > 1 and not self.label_weight:
            return _independent(_logits(part, found), _logits(part, true)).sum(-1).mean()
        if true.shape[-1] == 1:
            found, true = (functional.pad(_logits(part, x), (1, 0)) for x in (found, true))
        else:
            found, true = _logits(part, found), _logits(part, true)
        found, hard = found * self.logit_gain, found.new_zeros(())
        if labels is not None and self.label_weight:
            losses = functional.cross_entropy(
                found[:, 0], labels, ignore_index=NO_LABEL, reduction="sum"
            )
            hard = losses / (labels != NO_LABEL).sum().clamp(min=1)
        if self.classes is not None and len(self.classes) > 1:
            found, true = found[..., list(self.classes)], true[..., list(self.classes)]
        soft = TEMPERATURE**2 * _competing(found / TEMPERATURE, true / TEMPERATURE).mean()
        return (1 - self.label_weight) * soft + self.label_weight * hard

    def _detections(self, heads: Sequence[Head], mine: Tensors, theirs: Tensors) -> Tensor:
        loss, mass = torch.stack([self._head(head, mine, theirs) for head in heads]).sum(0)
        return (loss / (mass + 1).sqrt()).mean()

    def _head(self, head: Head, mine: Tensors, theirs: Tensors) -> Tensor:
        """For each image: the loss, and how many rows hold an object."""
        classes, presence, both = head.classes, head.objectness, (mine, theirs)
        parts = [part for part in head.fields if part is not classes or part.encoding != "plain"]
        ranked = presence or classes
        wanted = self._wanted(classes).to(mine[ranked.output].device)
        with torch.no_grad():
            chances = torch.maximum(*(_chances(ranked, _read(ranked, x)) for x in both))
            scores = (chances if presence else chances * wanted).amax(-1)
            rows = scores.topk(min(MOST_ROWS, scores.shape[1])).indices
        found, true = _taken(parts, mine, rows), _taken(parts, theirs, rows)
        sure = _chances(presence, true[presence])[..., 0] if presence else 1.0
        weight, rarity, loss = torch.as_tensor(sure), wanted.new_ones(()), wanted.new_zeros(())
        if classes in true:
            weight = sure * (_chances(classes, true[classes]) * wanted).amax(-1)
            # A row counts as the class that either model would report, so that false alarms do too.
            either = (_chances(classes, x[classes].detach()) for x in (found, true))
            rarity = wanted[(torch.maximum(*either) * (wanted > 0)).argmax(-1)]
            logits = [_logits(classes, x[classes]) for x in (found, true)]
            if classes.encoding.startswith("softmax"):
                loss = sure * rarity * _competing(*logits)
            else:
                loss = sure * (_independent(*logits) * wanted).sum(-1)
        if presence:
            logits = [_logits(presence, x[presence]) for x in (found, true)]
            loss = loss + rarity * _independent(*logits)[..., 0]
        lost = torch.zeros_like(weight)
        for part, curvature in curvatures(head, {p: _array(x) for p, x in true.items()}).items():
            squared = torch.as_tensor(curvature).to(weight) * (found[part] - true[part]).square()
            lost = lost + LOST_OVERLAP * (squared.sum(-1) / LOST_OVERLAP).log1p()
        total = (weight * lost).sum(1) + self._masks(head, weight, (found, true), both)
        # A divergence is half of the Fisher information that the weight is stated in.
        return torch.stack([loss.sum(1) + overlap_weight("") / 2 * total, weight.sum(1)])

    def _masks(
        self,
        head: Head,
        weight: Tensor,
        rows: Sequence[dict[Field, Tensor]],
        outputs: Sequence[Tensors],
    ) -> Tensor | float:
        """The overlap that each image's masks lose. Its surest rows stand for all."""
        if not ((mix := head.field("mask-weights")) and (box := head.field("box"))):
            return 0.0
        maps = self.task.fields("prototypes")[0].output
        surest, picks = weight.topk(min(MOST_MASKS, weight.shape[1]))
        picked = torch.arange(len(picks), device=picks.device)[:, None], picks
        logits = [
            torch.einsum("bnc,bchw->bnhw", side[mix][picked], tensors[maps].float())
            for side, tensors in zip(rows, outputs, strict=True)
        ]
        shares = box_shares(self.task, box, _array(rows[1][box][picked]))
        inside = torch.as_tensor(inside_boxes(shares, logits[0].shape[2:])).to(weight)
        each = 2 * (_independent(*logits) * inside).sum((2, 3)) / inside.sum((2, 3)).clamp(min=1)
        return (
            tuning.MASK_CURVATURE * (each * surest).sum(1) * weight.sum(1) / (surest.sum(1) + TINY)
        )

    def _wanted(self, part: Field) -> Tensor:
        if part.width == 1:
            return torch.ones(1)
        columns = range(part.width)
        chosen = columns if self.classes is None else self.classes
        flags = torch.tensor([c in chosen and c != self.task.background for c in columns])
        fits = self.class_weights and len(self.class_weights) == part.width
        return flags * torch.tensor(self.class_weights if fits else 1.0)


def relative_error(mine: Tensor, theirs: Tensor) -> Tensor:
    """For values of unknown meaning: the squared error, as a share of their variance."""
    finite = theirs.isfinite()
    mine, theirs = (x.float().where(finite, 0) for x in (mine, theirs))
    return functional.mse_loss(mine, theirs) / (theirs.var(correction=0) + TINY**2)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def _rows(part: Field, outputs: Tensors) -> Tensor:
    """The field's whole output as [images, rows, positions along the field's axis]."""
    values = outputs[part.output]
    values = values[..., None] if part.axis == values.ndim else values.movedim(part.axis, -1)
    return values.reshape(len(values), -1, values.shape[-1]).float()


def _read(part: Field, outputs: Tensors) -> Tensor:
    return _rows(part, outputs)[..., part.start : part.stop]


def _taken(parts: list[Field], outputs: Tensors, rows: Tensor) -> dict[Field, Tensor]:
    """Each output is indexed once, since every indexing costs a gradient of its full size."""
    images = torch.arange(len(rows), device=rows.device)[:, None]
    sources = {part.output: part for part in parts}
    taken = {name: _rows(part, outputs)[images, rows] for name, part in sources.items()}
    return {part: taken[part.output][..., part.start : part.stop] for part in parts}


def _logits(part: Field, scores: Tensor) -> Tensor:
    if part.encoding.endswith("logit"):
        return scores
    if part.encoding == "softmax":
        return (scores + TINY**3).log()
    return (scores.relu() + TINY).log() - ((1 - scores).relu() + TINY).log()


def _chances(part: Field, scores: Tensor) -> Tensor:
    if part.encoding == "logit":
        return scores.sigmoid()
    return scores.softmax(-1) if part.encoding == "softmax-logit" else scores


def _competing(mine: Tensor, theirs: Tensor) -> Tensor:
    return (theirs.softmax(-1) * (theirs.log_softmax(-1) - mine.log_softmax(-1))).sum(-1)


def _independent(mine: Tensor, theirs: Tensor) -> Tensor:
    softplus = functional.softplus
    return softplus(mine) - softplus(theirs) - theirs.sigmoid() * (mine - theirs)
