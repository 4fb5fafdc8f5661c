"""A calibrator that counts its own bins."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotrow import _native
from hotrow.torch._devices import backend_for, open_device
from hotrow.torch._lending import lend_from_host, uncompiled
from hotrow.torch._registry import calibrators
from hotrow.torch._settings import not_negative


@dataclass(frozen=True)
class ReliabilityRow:
    """The examples with predictions from `lower` to `upper`: their count, mean prediction and share of positives."""

    lower: float
    upper: float
    examples: int
    predicted: float
    observed: float


@dataclass(frozen=True)
class Scores:
    """How good one set of predictions is.

    `reliability` has the examples in order of prediction, in up to ten rows of about equal size. `calibration_error` is
    the mean gap between `predicted` and `observed` in those rows, weighted by their examples.
    """

    log_loss: float
    calibration_error: float
    reliability: list[ReliabilityRow]


@dataclass(frozen=True)
class CalibrationReport:
    """Scores of three kinds of prediction: `raw`, `shifted` by the log of `positive_weight` alone, and also `binned`.

    Printing it gives the scores as tables, and says whether the bins help.
    """

    raw: Scores
    shifted: Scores
    binned: Scores
    standard_error: float
    """The standard error of the difference in log loss between `binned` and `shifted`."""
    _text: str = field(repr=False)

    def bins_hurt(self) -> bool:
        """Whether the bins give a higher log loss than the shift alone."""
        return self.binned.log_loss > self.shifted.log_loss

    def __str__(self) -> str:
        return self._text


def _device_and_backend(device: torch.device | str, backend: str | None) -> tuple[torch.device, str]:
    return torch.device(device), backend_for(torch.device(device), backend)


class Calibrator:
    """Histogram binning: moves each predicted probability to the share of positives that its bin has seen.

    By default there are `bins` bins of equal width, from 0 to 1. Give at most one of these to change that:

    - `range`: the lowest and highest probability that the bins cover.
    - `boundaries`: the sorted probabilities between the bins.
    - `equal_counts`: a sample of logits, from which boundaries are chosen that give each bin an equal share.

    The other arguments:

    - `segments`: how many segment values get bins of their own. The methods then take a `segment_value` for each logit, or
      as many for each as `segment_lengths` says. Logits without exactly one value from 0 to `segments - 1` share one more
      set of bins.
    - `positive_weight`: its log is added to every logit. After training on a sample of the negatives, it is the share kept.
    - `in_use_above`: a bin changes predictions only once it has counted more examples than this.
    - `bin_weight`: the weight of the bin's share of positives in a prediction. The shifted probability has the rest.
    - `device`: the device of the tensors that the calibrator will be given.
    - `backend`: "cpu", "wgpu", "cuda" or "hip". The default is `HOTROW_BACKEND`, or else follows `device`.
    """

    def __init__(
        self,
        bins: int,
        *,
        segments: int = 0,
        positive_weight: float = 1.0,
        range: tuple[float, float] | None = None,
        boundaries: Sequence[float] | Tensor | None = None,
        equal_counts: Tensor | None = None,
        in_use_above: int = 20,
        bin_weight: float = 0.9995,
        device: torch.device | str = "cpu",
        backend: str | None = None,
    ) -> None:
        settings: dict[str, object] = {
            "bins": not_negative("bins", bins),
            "segments": not_negative("segments", segments),
            "positive_weight": positive_weight,
            "range": None if range is None else tuple(range),
            "boundaries": boundaries.tolist() if isinstance(boundaries, Tensor) else boundaries,
            "equal_counts": None if equal_counts is None else lend_from_host(equal_counts),
            "in_use_above": not_negative("in_use_above", in_use_above),
            "bin_weight": bin_weight,
        }
        self._place = _device_and_backend(device, backend)
        self._start(_native.Calibrator(open_device(*self._place, must_work=True), settings))

    def _start(self, native: _native.Calibrator) -> None:
        self._native, self._number = native, calibrators.register(self)

    @classmethod
    def load(
        cls, path: str | PathLike[str], *, device: torch.device | str = "cpu", backend: str | None = None
    ) -> "Calibrator":
        """Opens a calibrator from a file that `save` wrote. `device` and `backend` need not be those that saved it."""
        calibrator = cls.__new__(cls)
        calibrator._place = _device_and_backend(device, backend)
        calibrator._start(_native.Calibrator.load(open_device(*calibrator._place, must_work=True), path))
        return calibrator

    def save(self, path: str | PathLike[str]) -> None:
        """Waits, and writes the settings and counts to a file. An existing file is replaced atomically."""
        self._native.save(path)

    @property
    def bins(self) -> int:
        """The number of bins in each segment. With `equal_counts` there may be fewer than were asked for."""
        return self._native.layout()[0]

    @property
    def segments(self) -> int:
        """The number of segment values that have their own bins."""
        return self._native.layout()[1]

    @property
    def boundaries(self) -> list[float] | None:
        """The probabilities between the bins, or `None` if the bins are evenly spaced."""
        return self._native.layout()[2]

    def accumulate(
        self, logit: Tensor, labels: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> None:
        """Counts a batch of examples into the bins. Each label is 0 or 1, of any dtype."""
        if torch.compiler.is_compiling():
            torch.ops.hotrow._calibrator_accumulate(
                logit.detach(), segment_value, segment_lengths, self._number, labels.detach()
            )
        else:
            self._native.accumulate((logit, segment_value, segment_lengths), labels)

    def apply(self, logit: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None) -> Tensor:
        """Returns the calibrated probability of each logit, with the shape and dtype of `logit`. It has no gradient."""
        return self._apply(logit, segment_value, segment_lengths, False)[0]

    def apply_with_bins(
        self, logit: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the calibrated probability of each logit, and its bin id, which is `segment * bins + bin`."""
        predictions, bin_ids = self._apply(logit, segment_value, segment_lengths, True)
        return predictions, bin_ids

    def _apply(self, logit: Tensor, values: Tensor | None, lengths: Tensor | None, with_bins: bool) -> list[Tensor]:
        if torch.compiler.is_compiling():
            return list(torch.ops.hotrow._calibrator_apply(logit.detach(), values, lengths, self._number, with_bins))
        return self._native.apply((logit, values, lengths), with_bins)

    @uncompiled
    def report(
        self, logit: Tensor, labels: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> CalibrationReport:
        """Waits, and scores the calibration on held-out examples, which should not be ones given to `accumulate`."""
        scores, standard_error, text = self._native.report((logit, segment_value, segment_lengths), labels)
        raw, shifted, binned = (Scores(loss, error, [ReliabilityRow(*row) for row in rows]) for loss, error, rows in scores)
        return CalibrationReport(raw, shifted, binned, standard_error, text)

    def counts(self) -> tuple[Tensor, Tensor]:
        """Waits, and returns FBGEMM's `bin_num_examples` and `bin_num_positives`, on the CPU."""
        examples, positives = map(torch.from_dlpack, self._native.counts())
        return examples, positives

    def set_counts(self, examples: Tensor, positives: Tensor) -> None:
        """Replaces the count of examples and of positives in every bin. They are laid out as `counts` returns them."""
        self._native.set_counts(lend_from_host(examples.double()), lend_from_host(positives.double()))

    def merge(self, other: "Calibrator") -> None:
        """Waits, and adds the counts of `other`, which must have the same bins and may be on any device."""
        self._native.merge(other._native)

    def decay(self, factor: float) -> None:
        """Waits, and multiplies every count by `factor`, so that examples from now on weigh more."""
        self._native.decay(factor)

    def __getstate__(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            self.save(file := Path(folder, "calibrator"))
            return {name: value for name, value in vars(self).items() if name != "_number"} | {"_native": file.read_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "calibrator")).write_bytes(state["_native"])
            self._start(_native.Calibrator.load(open_device(*self._place, must_work=True), file))
