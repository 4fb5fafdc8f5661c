"""A calibrator's calls as operators, for `torch.compile`. A graph knows a calibrator by its number."""

import torch
from torch import Tensor

from hotrow.torch._library import define, keep_in_order, refuse_export
from hotrow.torch._registry import calibrators


def _apply(logit: Tensor, values: Tensor | None, lengths: Tensor | None, number: int, with_bins: bool) -> list[Tensor]:
    return calibrators.numbered(number)._native.apply((logit, values, lengths), with_bins)


def _fake_apply(logit: Tensor, values: Tensor | None, lengths: Tensor | None, number: int, with_bins: bool) -> list[Tensor]:
    refuse_export()
    return [logit.new_empty(logit.shape, dtype=dtype) for dtype in (logit.dtype, torch.int64)[: 1 + with_bins]]


def _accumulate(logit: Tensor, values: Tensor | None, lengths: Tensor | None, number: int, labels: Tensor) -> None:
    calibrators.numbered(number)._native.accumulate((logit, values, lengths), labels)


_LOGITS = "Tensor logit, Tensor? segment_value, Tensor? segment_lengths, int calibrator"
define("_calibrator_apply", f"({_LOGITS}, bool with_bins) -> Tensor[]", _apply, _fake_apply)
define("_calibrator_accumulate", f"({_LOGITS}, Tensor labels) -> ()", _accumulate, lambda *given: refuse_export())
# The compiler cannot see the counts, which one writes and the other reads.
keep_in_order("_calibrator_apply")
keep_in_order("_calibrator_accumulate")
