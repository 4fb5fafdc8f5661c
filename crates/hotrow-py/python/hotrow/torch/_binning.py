"""FBGEMM's three operators of histogram binning calibration."""

from typing import TypeAlias

import torch
from torch import Tensor

from hotrow._native import calibrate_with_arrays
from hotrow.torch._library import LIBRARY, bypass_dispatcher, define

Results: TypeAlias = tuple[Tensor, Tensor]


def _plain(
    logit: Tensor,
    examples: Tensor,
    positives: Tensor,
    positive_weight: float,
    lower: float,
    upper: float,
    in_use_after: int,
    bin_weight: float,
) -> Results:
    return calibrate_with_arrays(
        (logit, None, None), 0, examples, positives, None, None, (lower, upper), positive_weight, in_use_after, bin_weight
    )


def _by_feature(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    segments: int,
    examples: Tensor,
    positives: Tensor,
    bins: int,
    positive_weight: float,
    lower: float,
    upper: float,
    in_use_after: int,
    bin_weight: float,
) -> Results:
    logits = logit, values, lengths
    return calibrate_with_arrays(
        logits, segments, examples, positives, None, bins, (lower, upper), positive_weight, in_use_after, bin_weight
    )


def _generic(
    logit: Tensor,
    values: Tensor,
    lengths: Tensor,
    segments: int,
    examples: Tensor,
    positives: Tensor,
    boundaries: Tensor,
    positive_weight: float,
    in_use_after: int,
    bin_weight: float,
) -> Results:
    logits = logit, values, lengths
    return calibrate_with_arrays(
        logits, segments, examples, positives, boundaries, None, (0, 1), positive_weight, in_use_after, bin_weight
    )


def _fake(logit: Tensor, *_: object) -> Results:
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
            _generic,
        ),
    ):
        schema = f"(Tensor logit, {arguments}, SymInt bin_ctr_in_use_after, float bin_ctr_weight_value) -> (Tensor, Tensor)"
        define(name, schema, kernel, _fake)
        # The results have no gradient.
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        bypass_dispatcher(name, kernel)


_register()
