"""Optimizers for hotrow's tables, with the arguments and defaults of PyTorch's own.

Each takes a table, a module that has tables inside, a list of those, or parameter groups whose "params" are any of them.
It trains only the tables: give the dense parameters an optimizer from `torch.optim`. A step changes only the rows that
were looked up. An argument that hotrow does not support raises `NotImplementedError`.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from hotrow.torch._lending import uncompiled
from hotrow.torch._optimizer import Group, TableOptimizer, Tables, split
from hotrow.torch._settings import OptimizerSettings

__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad", "SparseAdam", "clip_grad_norm_"]


def _rule(name: str, group: Group, l2: float = 0.0) -> OptimizerSettings:
    betas = tuple(group.get("betas", (0.9, 0.999)))
    return OptimizerSettings(name, float(group["lr"]), group.get("eps", 1e-8), betas, l2, 0.0, 0.0)


class SGD(TableOptimizer):
    """`torch.optim.SGD`, with no momentum and no weight decay. `foreach` and `fused` are ignored."""

    _unsupported = "momentum", "dampening", "weight_decay", "nesterov", "differentiable"

    def __init__(
        self,
        params: Tables | Iterable[Group],
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        given = zip(self._unsupported, (momentum, dampening, weight_decay, nesterov, differentiable))
        super().__init__(params, {"lr": lr, "maximize": maximize, "foreach": foreach, "fused": fused, **dict(given)})

    def _rule(self, group: Group) -> OptimizerSettings:
        return _rule("exact_sgd", group)


class Adagrad(TableOptimizer):
    """`torch.optim.Adagrad`, with a sum of squares for each weight. `foreach` and `fused` are ignored."""

    _unsupported = "lr_decay", "weight_decay", "initial_accumulator_value", "differentiable"

    def __init__(
        self,
        params: Tables | Iterable[Group],
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        given = zip(self._unsupported, (lr_decay, weight_decay, initial_accumulator_value, differentiable))
        super().__init__(
            params, {"lr": lr, "eps": eps, "maximize": maximize, "foreach": foreach, "fused": fused, **dict(given)}
        )

    def _rule(self, group: Group) -> OptimizerSettings:
        return _rule("exact_adagrad", group)


class RowwiseAdagrad(TableOptimizer):
    """Adagrad with one sum for each row, of the mean of its squared gradient. Its state is then almost free.

    `weight_decay` times a row is added to the gradient of each row that was looked up.
    """

    def __init__(
        self,
        params: Tables | Iterable[Group],
        lr: float | Tensor = 1e-2,
        *,
        weight_decay: float = 0,
        eps: float = 1e-10,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "eps": eps, "maximize": maximize})

    def _rule(self, group: Group) -> OptimizerSettings:
        return _rule("exact_rowwise_adagrad", group, group["weight_decay"])


class Adam(TableOptimizer):
    """`torch.optim.SparseAdam`: a row's moments change only in the steps that look it up."""

    _unsupported = "weight_decay", "amsgrad"

    def __init__(
        self,
        params: Tables | Iterable[Group],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        given = zip(self._unsupported, (weight_decay, amsgrad))
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize, **dict(given)})

    def _rule(self, group: Group) -> OptimizerSettings:
        return _rule("sparse_adam", group)


SparseAdam = Adam


@uncompiled
def clip_grad_norm_(
    parameters: Tables,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` over tables and dense parameters together. Returns their norm, and does not wait.

    `parameters` is a model, or its `parameters()`, or any list of modules and parameters.
    """
    modules, dense = split(parameters)
    if modules and float(norm_type) != 2:
        raise NotImplementedError(f"hotrow does not support a `norm_type` of {norm_type}; it has 2")
    if any(module._stepper.is_fused and module.placeholder_autograd_tensor.requires_grad for module in modules):
        raise RuntimeError(
            "tables that update in the backward pass cannot be clipped; give them an optimizer of this module"
        )
    clipped = []
    for module in modules:
        # A tensor whose gradient is the table's norm adds as much to the total as the table would.
        if (norm := module._stepper.pending.norm(module.placeholder_autograd_tensor)) is not None:
            dense.append(proxy := torch.empty_like(norm))
            proxy.grad = norm
            clipped.append(module._stepper.pending)
    total: Tensor = torch.nn.utils.clip_grad_norm_(dense, max_norm, norm_type, error_if_nonfinite, foreach)
    factor = (float(max_norm) / (total + 1e-6)).clamp_(max=1.0)
    for pending in clipped:
        pending.scale(factor)
    return total
