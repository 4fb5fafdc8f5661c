"""FBGEMM's three operators of histogram binning calibration."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._devices import open_device
from hotrow.torch._lending import Call, Capsule
from hotrow.torch._library import LIBRARY, define
from hotrow.torch._settings import not_negative


class _Arrays(NamedTuple):
    bins: tuple[int, float, float] | Capsule
    segments: int
    positive_weight: float
    in_use_above: int
    bin_weight: float
    examples: Capsule
    positives: Capsule


def _calibrate(
    logit: Tensor,
    segment_value: Tensor | None,
    segment_lengths: Tensor | None,
    num_segments: int,
    examples: Tensor,
    positives: Tensor,
    bins: tuple[int, float, float] | Tensor,
    positive_weight: float,
    in_use_after: int,
    bin_weight: float,
) -> tuple[Tensor, Tensor]:
    num_bins = 0 if isinstance(bins, Tensor) else bins[0]
    for name, count in ("num_segments", num_segments), ("num_bins", num_bins), ("bin_ctr_in_use_after", in_use_after):
        not_negative(name, count)
    if num_segments == 0:
        segment_value = segment_lengths = None
    device = logit.device
    call = Call(device)
    logits = call.lend(logit), call.lend_any(segment_value), call.lend_any(segment_lengths)
    lent_bins = call.lend(bins) if isinstance(bins, Tensor) else bins
    counts = call.lend(examples), call.lend(positives)
    arrays = _Arrays(lent_bins, num_segments, positive_weight, in_use_after, bin_weight, *counts)
    prediction, lent_prediction = call.result(logit.shape, logit.dtype)
    bin_ids, lent_bin_ids = call.result((logit.numel(),), torch.int64)
    _native.calibrate_with_arrays(open_device(device), call.stream, logits, arrays, lent_prediction, lent_bin_ids)
    return prediction, bin_ids


def _plain(
    logit: Tensor,
    examples: Tensor,
    positives: Tensor,
    positive_weight: float,
    lower: float,
    upper: float,
    in_use_after: int,
    bin_weight: float,
) -> tuple[Tensor, Tensor]:
    bins = examples.numel(), lower, upper
    return _calibrate(logit, None, None, 0, examples, positives, bins, positive_weight, in_use_after, bin_weight)


def _by_feature(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    segments: int,
    examples: Tensor,
    positives: Tensor,
    num_bins: int,
    positive_weight: float,
    lower: float,
    upper: float,
    in_use_after: int,
    bin_weight: float,
) -> tuple[Tensor, Tensor]:
    bins = num_bins, lower, upper
    return _calibrate(logit, values, lengths, segments, examples, positives, bins, positive_weight, in_use_after, bin_weight)


def _fake(logit: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return logit.new_empty(logit.shape), logit.new_empty(logit.numel(), dtype=torch.int64)


def _register() -> None:
    segments = "Tensor segment_value, Tensor segment_lengths, SymInt num_segments"
    counts = "Tensor bin_num_examples, Tensor bin_num_positives"
    even = "float positive_weight, float lower_bound, float upper_bound"
    for name, arguments, kernel in (
        ("histogram_binning_calibration", f"{counts}, {even}", _plain),
        ("histogram_binning_calibration_by_feature", f"{segments}, {counts}, SymInt num_bins, {even}", _by_feature),
        (
            "generic_histogram_binning_calibration_by_feature",
            f"{segments}, {counts}, Tensor bin_boundaries, float positive_weight",
            _calibrate,
        ),
    ):
        schema = f"(Tensor logit, {arguments}, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) -> (Tensor, Tensor)"
        define(name, schema, kernel, _fake)
        # The results have no gradient.
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")


_register()
