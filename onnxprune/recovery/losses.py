"""How far a model's answers are from its teacher's, in the task's terms.

These are the divergences whose curvature `evaluation.damage` measures, over the same fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from onnxprune.evaluation.damage import BOX_WEIGHT, box_scale
from onnxprune.evaluation.layout import Field, Task
from onnxprune.recovery.network import Tensors

TINY = 1e-6
TEMPERATURE = 2.0
# Of each head's rows, those that either model scores highest. The rest are background to both.
MOST_ROWS = 1024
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

    def __call__(self, mine: Tensors, theirs: Tensors, labels: Tensor | None = None) -> Tensor:
        fields = [f for f in self.task.fields() if f.output in self.names and f.encoding != "plain"]
        terms = []
        if self.task.kind != "detection":
            terms += [self._scores(part, mine, theirs, labels) for part in fields]
        elif fields and all(part.output in self.names for part in self.task.fields()):
            terms.append(self._detections(mine, theirs))
        covered = {part.output for part in fields} if terms else set()
        terms += [relative_error(mine[n], theirs[n]) for n in self.names if n not in covered]
        return torch.stack(terms).sum()

    def _scores(self, part: Field, mine: Tensors, theirs: Tensors, labels: Tensor | None) -> Tensor:
        found, true = _read(part, mine), _read(part, theirs)
        if true.shape[-1] == 1:
            found, true = (functional.pad(_logits(part, x), (1, 0)) for x in (found, true))
        else:
            found, true = _logits(part, found), _logits(part, true)
        hard = found.new_zeros(())
        if labels is not None and self.label_weight:
            losses = functional.cross_entropy(
                found[:, 0], labels, ignore_index=NO_LABEL, reduction="sum"
            )
            hard = losses / (labels != NO_LABEL).sum().clamp(min=1)
        if self.classes is not None and len(self.classes) > 1:
            found, true = found[..., list(self.classes)], true[..., list(self.classes)]
        soft = TEMPERATURE**2 * _competing(found / TEMPERATURE, true / TEMPERATURE).mean()
        return (1 - self.label_weight) * soft + self.label_weight * hard

    def _detections(self, mine: Tensors, theirs: Tensors) -> Tensor:
        boxes = self.task.fields("box")
        objectness: Sequence[Field | None] = self.task.fields("objectness") or [None] * len(boxes)
        heads = zip(boxes, self.task.fields("classes"), objectness, strict=True)
        loss, mass = torch.stack([self._head(*fields, mine, theirs) for fields in heads]).sum(0)
        return (loss / (mass + 1).sqrt()).mean()

    def _head(
        self, box: Field, classes: Field, presence: Field | None, mine: Tensors, theirs: Tensors
    ) -> Tensor:
        """For each image: the loss, and how many rows hold an object."""
        parts = [box, classes, *([presence] if presence else [])]
        both, wanted = (mine, theirs), self._wanted(classes).to(mine[box.output].device)
        with torch.no_grad():
            chances = torch.maximum(*(_chances(parts[-1], _read(parts[-1], x)) for x in both))
            scores = (chances if presence else chances * wanted).amax(-1)
            rows = scores.topk(min(MOST_ROWS, scores.shape[1])).indices
        found, true = _taken(parts, mine, rows), _taken(parts, theirs, rows)
        sure = _chances(presence, true[presence])[..., 0] if presence else 1.0
        weight = sure * (_chances(classes, true[classes]) * wanted).amax(-1)
        # A row counts as the class that either model would report, so that false alarms do too.
        guesses = torch.maximum(*(_chances(classes, x[classes].detach()) for x in (found, true)))
        rarity = wanted[(guesses * (wanted > 0)).argmax(-1)]
        logits = [_logits(classes, x[classes]) for x in (found, true)]
        if classes.encoding.startswith("softmax"):
            loss = sure * rarity * _competing(*logits)
        else:
            loss = sure * (_independent(*logits) * wanted).sum(-1)
        if presence:
            logits = [_logits(presence, x[presence]) for x in (found, true)]
            loss = loss + rarity * _independent(*logits)[..., 0]
        scale = torch.as_tensor(box_scale(box, true[box].cpu().numpy())).to(weight)
        errors = ((found[box] - true[box]) / scale).square().log1p().sum(-1)
        return torch.stack([(loss + BOX_WEIGHT * weight * errors).sum(1), weight.sum(1)])

    def _wanted(self, part: Field) -> Tensor:
        columns = range(part.stop - part.start)
        chosen = columns if self.classes is None else self.classes
        flags = torch.tensor([c in chosen and c != self.task.background for c in columns])
        return flags * torch.tensor(self.class_weights or 1.0)


def relative_error(mine: Tensor, theirs: Tensor) -> Tensor:
    """For values of unknown meaning: the squared error, as a share of their variance."""
    finite = theirs.isfinite()
    mine, theirs = (x.float().where(finite, 0) for x in (mine, theirs))
    return functional.mse_loss(mine, theirs) / (theirs.var(correction=0) + TINY**2)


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
