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
from hotrow.torch._lending import Call, Capsule, lend_from_host, uncompiled
from hotrow.torch._settings import not_negative


@dataclass(frozen=True)
class ReliabilityRow:
    """Examples with predictions from `lower` to `upper`: their mean prediction, and their share of positives."""

    lower: float
    upper: float
    examples: int
    predicted: float
    observed: float


@dataclass(frozen=True)
class Scores:
    """How good one set of predictions is."""

    log_loss: float
    calibration_error: float
    reliability: list[ReliabilityRow]


@dataclass(frozen=True)
class CalibrationReport:
    """The scores of the raw probabilities, the shift alone, and the bins. It prints as tables and a verdict."""

    raw: Scores
    shifted: Scores
    binned: Scores
    standard_error: float
    """Of the difference in log loss between `binned` and `shifted`."""
    _text: str = field(repr=False)

    def bins_hurt(self) -> bool:
        """Whether the bins give a higher log loss than the shift alone."""
        return self.binned.log_loss > self.shifted.log_loss

    def __str__(self) -> str:
        return self._text


def _lend(
    logit: Tensor, values: Tensor | None, lengths: Tensor | None
) -> tuple[Call, tuple[Capsule, Capsule | None, Capsule | None]]:
    if values is None and lengths is not None:
        raise ValueError("`segment_lengths` needs `segment_value`")
    call = Call(logit.device)
    return call, (call.lend(logit), call.lend_any(values), call.lend_any(lengths))


def _place(device: torch.device | str, backend: str | None) -> tuple[torch.device, str]:
    return torch.device(device), backend_for(torch.device(device), backend)


class Calibrator:
    """Histogram binning: moves each predicted probability to the share of positives that its bin has seen.

    The bins are even over `range`, or lie between `boundaries`, or share out the sample of logits `equal_counts`.
    With `segments`, each logit has one `segment_value`, or as many as `segment_lengths` says. `device` is that of
    the tensors that it will be given.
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
        self._place = _place(device, backend)
        self._native = _native.Calibrator(open_device(*self._place, must_work=True), settings)

    @classmethod
    def load(
        cls, path: str | PathLike[str], *, device: torch.device | str = "cpu", backend: str | None = None
    ) -> "Calibrator":
        """Opens what `save` wrote, on any backend."""
        calibrator = cls.__new__(cls)
        calibrator._place = _place(device, backend)
        calibrator._native = _native.Calibrator.load(open_device(*calibrator._place, must_work=True), path)
        return calibrator

    def save(self, path: str | PathLike[str]) -> None:
        """Waits, and writes the settings and counts. A file that is there is replaced whole, or not at all."""
        self._native.save(path)

    @property
    def bins(self) -> int:
        """In each segment. `equal_counts` may leave fewer than were asked for."""
        return self._native.layout()[0]

    @property
    def segments(self) -> int:
        """The segment values that have their own bins."""
        return self._native.layout()[1]

    @property
    def boundaries(self) -> list[float] | None:
        """The probabilities between the bins, unless they are evenly spaced."""
        return self._native.layout()[2]

    @uncompiled
    def accumulate(
        self, logit: Tensor, labels: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> None:
        """Counts a batch into the bins. A label is 0 or 1, of any type."""
        call, logits = _lend(logit, segment_value, segment_lengths)
        self._native.accumulate(call.stream, logits, call.lend(labels, torch.float32))

    @uncompiled
    def apply(self, logit: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None) -> Tensor:
        """The calibrated probability of each logit, in the same shape and type. It has no gradient."""
        call, logits = _lend(logit, segment_value, segment_lengths)
        predictions, lent = call.result(logit.shape, logit.dtype)
        self._native.apply(call.stream, logits, lent, None)
        return predictions

    @uncompiled
    def apply_with_bins(
        self, logit: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Like `apply`, and also returns each logit's bin."""
        call, logits = _lend(logit, segment_value, segment_lengths)
        predictions, lent = call.result(logit.shape, logit.dtype)
        bin_ids, lent_bin_ids = call.result(logit.shape, torch.int64)
        self._native.apply(call.stream, logits, lent, lent_bin_ids)
        return predictions, bin_ids

    @uncompiled
    def report(
        self, logit: Tensor, labels: Tensor, segment_value: Tensor | None = None, segment_lengths: Tensor | None = None
    ) -> CalibrationReport:
        """Waits, and scores examples that were held out from those that were counted."""
        call, logits = _lend(logit, segment_value, segment_lengths)
        scores, standard_error, text = self._native.report(call.stream, logits, call.lend(labels, torch.float32))
        raw, shifted, binned = (Scores(loss, error, [ReliabilityRow(*row) for row in rows]) for loss, error, rows in scores)
        return CalibrationReport(raw, shifted, binned, standard_error, text)

    def counts(self) -> tuple[Tensor, Tensor]:
        """Waits, and returns FBGEMM's `bin_num_examples` and `bin_num_positives`, on the CPU."""
        examples, positives = map(torch.from_dlpack, self._native.counts())
        return examples, positives

    def set_counts(self, examples: Tensor, positives: Tensor) -> None:
        """Replaces those counts."""
        self._native.set_counts(lend_from_host(examples.double()), lend_from_host(positives.double()))

    def merge(self, other: "Calibrator") -> None:
        """Waits, and adds the counts of a calibrator with the same bins, on any device."""
        self._native.merge(other._native)

    def decay(self, factor: float) -> None:
        """Waits, and multiplies every count by `factor`, so that examples from now on weigh more."""
        self._native.decay(factor)

    def __getstate__(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            self.save(file := Path(folder, "calibrator"))
            return vars(self) | {"_native": file.read_bytes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "calibrator")).write_bytes(state["_native"])
            self._native = _native.Calibrator.load(open_device(*self._place, must_work=True), file)
