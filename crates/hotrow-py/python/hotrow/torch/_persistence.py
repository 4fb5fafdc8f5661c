"""How `EmbeddingBags` keeps its tables in a state and in a pickle."""

import sys
from types import FrameType
from typing import Any

from torch import nn

from hotrow.torch import _state, _tied
from hotrow.torch._module import TableModule
from hotrow.torch._settings import Settings


class PersistentModule(TableModule):
    """A module whose state has all that a checkpoint has."""

    def _open(self, settings: Settings) -> None:
        """Builds the tables."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._prepare_state()
        destination.update({prefix + name: tensor for name, tensor in _tied.read(self._core).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        needed, optional = _state.needed_keys(self._settings), _state.optional_keys(self._settings)
        state = {name: _tied.plain(given[name]) for name in needed + optional if name in given}
        missing = [prefix + name for name in needed if name not in given]
        unexpected = [prefix + name for name in given if name not in state]
        missing_keys += missing
        unexpected_keys += unexpected
        try:
            if (missing or unexpected) and _is_strict(sys._getframe()):
                raise ValueError("no table was loaded, since the keys differ; `strict=False` loads those that are there")
            if state:
                _state.write(self._core, state)
                self._core.note_load(error_msgs)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or type(self).__name__}: {error}")

    def _state_keys(self) -> list[str]:
        unlisted = {f"{table.name}.ids" for table in self._settings.tables if table.placement != "disk" and not table.keys}
        keys = _state.needed_keys(self._settings) + _state.optional_keys(self._settings)
        return [key for key in keys if key not in unlisted]

    def __getstate__(self) -> dict[str, Any]:
        attributes = self._attributes_to_copy()
        # A `GradScaler` is left out: a copy of it would fall behind the one that scales the loss.
        scale = self._stepper.loss_scale if isinstance(self._stepper.loss_scale, float) else None
        return attributes | {"_settings": self._settings, "_tables": _state.read(self._core), "_loss_scale": scale}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._open(vars(self).pop("_settings"))
        self._stepper.loss_scale = vars(self).pop("_loss_scale", None)
        _state.write(self._core, vars(self).pop("_tables"))


def _is_strict(frame: FrameType | None) -> bool:
    """The `strict` that the user passed to `load_state_dict`. PyTorch passes `True` to each module, whatever it was."""
    while frame and frame.f_code is not nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return frame is not None and bool(frame.f_locals["strict"])
