"""What a model's output predicts, judging by its criterion and the target's field."""

from typing import Any

import torch
import torch.nn.functional as F

from distseq.data.fields import Field, Floats
from distseq.errors import InputError
from distseq.nn import ParallelCriterion, SequencerCriterion
from distseq.nn.tables import leaves, map_leaves, matched

_ON_LOGITS = (torch.nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits)
_ON_PROBABILITIES = (torch.nn.BCELoss, F.binary_cross_entropy)


def decode(criterion: Any, output: Any, targets: Any) -> Any:
    if not isinstance(criterion, ParallelCriterion) and hasattr(criterion, "decode"):
        return criterion.decode(output)
    if isinstance(criterion, ParallelCriterion):
        outputs = matched(criterion.criteria, output, "the output")
        terms = zip(leaves(criterion.criteria), outputs, matched(criterion.criteria, targets, "targets"), strict=True)
        decoded = (decode(*term) for term in terms)
        return map_leaves(lambda _: next(decoded), criterion.criteria)
    parts = zip(matched(targets, output, "the output"), leaves(targets), strict=True)
    decoded = (_decode_one(criterion, *part) for part in parts)
    return map_leaves(lambda _: next(decoded), targets)


def _decode_one(criterion: Any, output: Any, field: Field) -> Any:
    if _is_among(criterion, _ON_LOGITS):
        output = torch.sigmoid(output)
    if isinstance(field, Floats):
        return output
    if _is_among(criterion, _ON_LOGITS + _ON_PROBABILITIES):
        return torch.where(torch.gt(output, 0.5), 1, 0)
    if output.dim() < field.depth + 2:
        raise InputError(
            f"the output for {field.columns[0]!r} has no axis of classes; give the Task a decode= function"
        )
    return output.argmax(-1)


def check_binary_targets(criterion: Any, targets: Any) -> None:
    """Binary cross-entropy takes any number as a target, and would train on nonsense without a word."""
    if isinstance(criterion, ParallelCriterion):
        for term in zip(leaves(criterion.criteria), matched(criterion.criteria, targets, "targets"), strict=True):
            check_binary_targets(*term)
    elif _is_among(criterion, _ON_LOGITS + _ON_PROBABILITIES):
        for field in leaves(targets):
            if (any(field.mean) or set(field.scale) != {1}) if isinstance(field, Floats) else len(field) > 2:
                raise InputError(
                    f"binary cross-entropy needs {field.columns[0]!r} as two labels or data.floats(..., scale=False)"
                )


def _is_among(criterion: Any, kinds: tuple[Any, ...]) -> bool:
    if isinstance(criterion, SequencerCriterion):
        criterion = criterion.criterion
    return type(criterion) in kinds or getattr(criterion, "func", criterion) in kinds
