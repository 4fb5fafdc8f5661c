"""`TableOptimizer`: the base of the optimizers of `hotrow.torch.optim`."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from hotrow import _native
from hotrow.torch import _registry
from hotrow.torch._keys import keys_of
from hotrow.torch._lending import uncompiled
from hotrow.torch._module import TableModule
from hotrow.torch._pending import Pending
from hotrow.torch._rows import Part, parts_of, pieces_of
from hotrow.torch._settings import MOMENTS, OptimizerSettings
from hotrow.torch._single_table import Weight

Tables: TypeAlias = nn.Module | Tensor | Iterable[nn.Module | Tensor]
Group: TypeAlias = dict[str, Any]

_KEYED = "keys_and_moments"
_STOCK_CLIPPING = (
    "the clipping of `torch.nn.utils` would leave out the gradient of hotrow's tables; use "
    "`hotrow.torch.optim.clip_grad_norm_`, or pass only the dense parameters"
)


class StandIn(Tensor):
    """A module's entry in a parameter group. Its `grad` is a factor on the module's pending gradient.

    That is how a `GradScaler` finds an overflow and divides out its scale, with no wait.
    """

    module: TableModule
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(module: TableModule) -> "StandIn":
        stand_in: StandIn = Tensor._make_subclass(StandIn, torch.zeros(1, dtype=torch.float32, device="cpu"), True)
        stand_in.module = module
        return stand_in

    @property
    def grad(self) -> Tensor | None:
        return self.module._stepper.pending.factor(self.module.placeholder_autograd_tensor)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is None:
            self.module._stepper.pending.discard()
        elif value is not self.grad:
            raise NotImplementedError(
                "hotrow does not support replacing a table's gradient, as `get_optimizer_state_dict` does; scale it in "
                "place, or use the optimizer's own `state_dict`"
            )

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"StandIn({self.module})"


def split(given: Tables) -> tuple[list[TableModule], list[Tensor]]:
    """The modules with tables among modules and parameters, and the other parameters. Each appears once."""
    by_anchor = _registry.by_anchor()
    modules: dict[TableModule, None] = {}
    dense: dict[int, Tensor] = {}
    for each in [given] if isinstance(given, nn.Module | Tensor) else given:
        if not isinstance(each, nn.Module | Tensor):
            raise TypeError(f"hotrow was given {type(each).__name__} where it needs a module or a parameter")
        for parameter in each.parameters() if isinstance(each, nn.Module) else [each]:
            module = parameter.module if isinstance(parameter, StandIn | Weight) else by_anchor.get(id(parameter))
            if module is None:
                dense[id(parameter)] = parameter
            else:
                modules[module] = None
    return list(modules), list(dense.values())


class TableOptimizer(torch.optim.Optimizer):
    # `GradScaler` then passes its scale and its flag as tensors, and does not wait to read the flag.
    _step_supports_amp_scaling = True
    # PyTorch's arguments that are accepted only as `None`, `False` or 0.
    _unsupported: tuple[str, ...] = ()

    def __init__(self, params: Tables | Iterable[Group], defaults: Group) -> None:
        given: list[Any] = [params] if isinstance(params, nn.Module | Tensor) else list(params)
        _guard_pytorchs_helpers()
        # Loaded moments of keyed tables. They wait for their keys, since the model's state may be loaded second.
        self._awaiting_keys: dict[TableModule, tuple[Tensor, list[Tensor]]] = {}
        super().__init__(given if given and isinstance(given[0], dict) else [{"params": given}], defaults)

    def _rule(self, group: Group) -> OptimizerSettings:
        raise NotImplementedError

    def _checked_rule(self, group: Group) -> OptimizerSettings:
        for name in self._unsupported:
            if group.get(name):
                raise NotImplementedError(f"hotrow does not support `{name}` in {type(self).__name__}")
        rule = self._rule(group)
        if rule.l2 and any(each.module._settings.padding_id is not None for each in group["params"]):
            raise NotImplementedError("hotrow does not support `weight_decay` on a table that has a `padding_idx`")
        return rule

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, whose "params" are tables or modules that have tables inside."""
        params = param_group["params"]
        params = [params] if isinstance(params, nn.Module | Tensor) else list(params)
        modules, _ = split(params)
        if split([each for each in params if isinstance(each, Tensor)])[1]:
            raise TypeError(f"{type(self).__name__} trains only hotrow's tables; pass their module, and no dense parameters")
        if not modules:
            raise ValueError(f"{type(self).__name__} was given none of hotrow's tables")
        for module in modules:
            if module._stepper.pending.optimizer is self:
                raise ValueError("a table appears in more than one parameter group")
            if module._settings.max_gradient is not None:
                raise NotImplementedError("hotrow does not support `gradient_clipping` here; use `clip_grad_norm_`")
        group = self.defaults | param_group | {"params": [*map(StandIn.of, modules)]}
        _native.check_optimizer(rule := self._checked_rule(group))
        for module in modules:
            module._give_to(self, rule)
        super().add_param_group(group)

    def _pending_of(self, module: TableModule) -> Pending:
        pending = module._stepper.pending
        if pending.optimizer is not self:
            raise RuntimeError("a later optimizer has taken over a table of this one")
        return pending

    @uncompiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the pending gradients. `step` does that too."""
        for group in self.param_groups:
            for stand_in in group["params"]:
                self._pending_of(stand_in.module).discard()

    @uncompiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients of all the backward passes since the last step, as one update of each row. It does not wait."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._write_awaiting()
        factor = self._scalers_factor()
        try:
            for group, rule in [(group, self._checked_rule(group)) for group in self.param_groups]:
                for stand_in in group["params"]:
                    anchor = stand_in.module.placeholder_autograd_tensor
                    self._pending_of(stand_in.module).update(anchor, rule, bool(group.get("maximize")), factor)
        except Exception:
            # A scaler leaves these behind when a step raises, and would then apply its scale twice in the next.
            for name in "grad_scale", "found_inf":
                vars(self).pop(name, None)
            raise
        return loss

    def _scalers_factor(self) -> Tensor | None:
        """Under `GradScaler.step`, what undoes its scale, or NaN if any of the gradients has overflowed."""
        has_overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if not isinstance(has_overflowed, Tensor):
            return None
        return torch.where(has_overflowed > 0, math.nan, 1.0 if scale is None else scale.reciprocal())

    def _moments(self, module: TableModule) -> dict[str, Part]:
        """A module's moments under PyTorch's names, unless they are in the module's own state."""
        names = [name for _, name, _ in MOMENTS[module._settings.optimizer.name]]
        return (
            dict(zip(names, parts_of(module._core, module._settings.tables[0].name)[1:])) if module._settings.is_nn else {}
        )

    def _stand_ins(self) -> list[StandIn]:
        return [stand_in for group in self.param_groups for stand_in in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """Waits, and returns the groups, and a CPU copy of each table's step count and moments."""
        self._write_awaiting()
        try:
            for stand_in in self._stand_ins():
                self._pending_of(module := stand_in.module)
                moments = _read_moments(self._moments(module))
                # `torch.distributed.checkpoint` loads only tensors in place.
                steps = torch.tensor(_native.scalars(module._tables)[1], dtype=torch.float64, device="cpu")
                self.state[stand_in] = {"step": steps} | moments
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this optimizer, or of PyTorch's own over tables of the same shapes. A bad one changes nothing."""
        groups = self.param_groups
        try:
            super().load_state_dict(state_dict)
            self.param_groups = [self.defaults | group for group in self.param_groups]
            for group in self.param_groups:
                _native.check_optimizer(self._checked_rule(group))
            numbers, loads = (number for group in state_dict["param_groups"] for number in group["params"]), []
            for each, number in zip(self._stand_ins(), numbers):
                # `self.state` has floats, which cannot hold a key. `torch.distributed.checkpoint` puts a tuple under a string.
                given = state_dict["state"].get(number, {}) | state_dict["state"].get(str(number), {})
                state = self.state[each] | {name: given[name] for name in given.keys() & {_KEYED}}
                loads.append((each.module, self._checked_state(each.module, state)))
        except BaseException:
            self.param_groups = groups
            raise
        finally:
            self.state.clear()
        for module, (steps, keys, moments) in loads:
            with module._core.writing("the optimizer's state"):
                module._tables.set_steps(steps)
                for part, values in moments:
                    for rows in pieces_of(part):
                        part.write(rows, values[rows.start : rows.stop])
            if keys is not None:
                self._awaiting_keys[module] = keys, [values for _, values in moments]
        self._write_awaiting(may_wait=True)

    def _write_awaiting(self, may_wait: bool = False) -> None:
        for module, (keys, moments) in [*self._awaiting_keys.items()]:
            parts = [*self._moments(module).values()]
            if torch.isin(keys, keys_of(module._core, parts[0].table)).all():
                with module._core.writing("the optimizer's state"):
                    for part, values in zip(parts, moments):
                        part.write(keys, values)
                del self._awaiting_keys[module]
            elif may_wait:
                self._awaiting_keys[module] = keys.clone(), [values.clone() for values in moments]
            else:
                raise ValueError(
                    "the optimizer's state has moments of keys that its table lacks; load the model's state too"
                )

    def _checked_state(
        self, module: TableModule, state: dict[str, Any]
    ) -> tuple[int, Tensor | None, list[tuple[Part, Tensor]]]:
        """The count of steps, the keys if the table is keyed, and each moment with its values."""
        self._pending_of(module)
        moments, steps = self._moments(module), int(state.get("step", 0))
        keys = next((_checked_keys(part, state) for part in moments.values() if part.is_keyed), None)
        shapes = {name: part.shape if keys is None else (len(keys), *part.shape[1:]) for name, part in moments.items()}
        # PyTorch's optimizers have no state until their first step.
        state = state or {name: torch.zeros((), device="cpu").expand(shape) for name, shape in shapes.items()}
        state = state | dict(zip(moments, state.get(_KEYED, ())[1:]))
        for name, part in moments.items():
            if not isinstance(values := state.get(name), Tensor) or values.shape != shapes[name]:
                raise ValueError(f"the state needs a tensor `{name}` of shape {list(shapes[name])}")
            least, most = (values if values.numel() else values.new_zeros(1)).aminmax()
            if not (least.isfinite() and most.isfinite() and (least >= 0 or part.name == "first_moment")):
                raise ValueError(f"`{name}` has values from {float(least)} to {float(most)}, which it cannot have")
        if steps < 0:
            raise ValueError(f"`step` is {steps}, and must not be negative")
        return steps, keys, [(part, state[name]) for name, part in moments.items()]

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("an optimizer of hotrow's tables cannot be copied or pickled; use `state_dict`")


def _read_moments(moments: dict[str, Part]) -> dict[str, Any]:
    parts = [*moments.values()]
    if not parts or not parts[0].is_keyed:
        return {name: part.read(part.chosen(None)) for name, part in moments.items()}
    # `torch.distributed.checkpoint` replaces a tuple whole, whereas a tensor would have to keep its shape.
    keys = parts[0].chosen(None)
    return {_KEYED: (keys, *(part.read(keys) for part in parts))}


def _checked_keys(part: Part, state: dict[str, Any]) -> Tensor:
    """The keys that a state has moments for. An empty state has zeros for all the table's."""
    keys = (state.get(_KEYED) or [None])[0] if state else keys_of(part.core, part.table)
    if not isinstance(keys, Tensor) or keys.dtype != torch.int64:
        raise ValueError(f"the state of a keyed table needs `{_KEYED}`: its int64 keys, and then each moment")
    return keys.cpu()


@functools.cache
def _guard_pytorchs_helpers() -> None:
    """Wraps the functions of PyTorch's that act on each parameter's `grad`, and so would miss a pending gradient."""
    zero_grad = nn.Module.zero_grad

    @functools.wraps(zero_grad)
    def zero_tables_too(model: nn.Module, set_to_none: bool = True) -> None:
        zero_grad(model, set_to_none)
        for module in model.modules():
            if isinstance(module, TableModule):
                module._stepper.pending.discard()

    nn.Module.zero_grad = uncompiled(zero_tables_too)  # type: ignore[method-assign, assignment]
    clips = [(nn.utils, "clip_grad_value_")]
    if hasattr(nn.utils, "clip_grads_with_norm_"):
        # `clip_grad_norm_` looks the last one up at each call, however it was itself imported.
        clips += [(nn.utils, "clip_grads_with_norm_"), (nn.utils.clip_grad, "_clip_grads_with_norm_")]
    else:
        # PyTorch 2.5 lacks those two.
        clips += [(nn.utils, "clip_grad_norm_"), (nn.utils.clip_grad, "clip_grad_norm_")]
    for owner, name in clips:
        setattr(owner, name, _refusing_tables(getattr(owner, name)))


def _refusing_tables(clip: Callable[..., Tensor | None]) -> Callable[..., Tensor | None]:
    @functools.wraps(clip)
    def guarded(parameters: Tensor | Iterable[Tensor], *arguments: Any, **options: Any) -> Tensor | None:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        _refuse_clipping(listed)
        return clip(listed, *arguments, **options)

    return guarded


@uncompiled
def _refuse_clipping(parameters: list[Tensor]) -> None:
    if any(
        each._stepper.pending.has_optimizer and each.placeholder_autograd_tensor.requires_grad
        for each in split(parameters)[0]
    ):
        raise RuntimeError(_STOCK_CLIPPING)
