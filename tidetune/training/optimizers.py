"""The built-in optimizers, and pickle-free serialization of any optimizer's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tidetune.core.errors import InputError

_ADAM_KERNELS = {"adam": torch._fused_adam_, "adamw": torch._fused_adamw_}
_SCHEDULED_KEYS = ("lr", "momentum", "initial_lr", "max_lr", "min_lr")


class FusedOptimizer(Optimizer):
    """Equivalent to `torch.optim.Adam`, `AdamW` or `SGD` with `fused=True`, on the same kernels.

    Those classes, and the `Optimizer` methods overridden here, import `torch._dynamo`, which takes
    as long as importing torch. A step can be captured in a CUDA graph if `lr` is a device tensor.
    """

    def __init__(self, parameters: Sequence[Tensor], params: Mapping[str, Any]) -> None:
        self._name = params["optimizer"]
        if self._name not in (*_ADAM_KERNELS, "sgd"):
            raise InputError(
                f"The optimizer {self._name!r} is not built in. Use adamw, adam or sgd, or return "
                "it from the task's build_optimizer."
            )
        defaults = {"lr": float(params["lr"]), "weight_decay": params["weight_decay"]}
        if self._name == "sgd":
            defaults["momentum"] = params["momentum"]
        else:
            defaults |= {"betas": (0.9, 0.999), "eps": 1e-8}
        groups: dict[torch.dtype, list[Tensor]] = {}  # a CUDA kernel takes one dtype
        for parameter in parameters:
            groups.setdefault(parameter.dtype, []).append(parameter)
        super().__init__([{"params": group, "fused": True} for group in groups.values()], defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        update = self._update_sgd if self._name == "sgd" else self._update_adam
        for group in self.param_groups:
            if parameters := [value for value in group["params"] if value.grad is not None]:
                options = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
                update(parameters, [value.grad for value in parameters], group, **options)

    def _update_adam(
        self, parameters: list[Tensor], gradients: list[Any], group: dict[str, Any], **options: Any
    ) -> None:
        steps = self._get_state(parameters, "step")
        means, squares = (self._get_state(parameters, name) for name in ("exp_avg", "exp_avg_sq"))
        options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True), eps=group["eps"])
        torch._foreach_add_(steps, 1)
        options |= {"amsgrad": False, "maximize": False}
        _ADAM_KERNELS[self._name](parameters, gradients, means, squares, [], steps, **options)

    def _update_sgd(
        self, parameters: list[Tensor], gradients: list[Any], group: dict[str, Any], **options: Any
    ) -> None:
        # Without dampening, a zero buffer gives the same first step as `is_first_step`.
        buffers = self._get_state(parameters, "momentum_buffer") if group["momentum"] else []
        options |= {"momentum": group["momentum"], "dampening": 0.0, "nesterov": False}
        torch._fused_sgd_(
            parameters, gradients, buffers, maximize=False, is_first_step=False, **options
        )

    def _get_state(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        """Return each parameter's state tensor `name`, which is initially zero."""
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if name not in state:
                state[name] = (
                    parameter.new_zeros((), dtype=torch.float32)
                    if name == "step"
                    else torch.zeros_like(parameter)
                )
        return [state[name] for state in states]


def dump_optimizer_state(
    optimizer: Optimizer, parameters: Sequence[Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the state as JSON values and as tensors named `INDEX/NAME`, by `parameters` index."""
    tensors: dict[str, Tensor] = {}
    values: dict[str, Any] = {"state": {}, "groups": []}
    for index, parameter in enumerate(parameters):
        for name, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):
                tensors[f"{index}/{name}"] = value.contiguous()
            else:
                values["state"].setdefault(index, {})[name] = value
    for group in optimizer.param_groups:
        # Some optimizers keep counters in their groups. The schedule sets the other values.
        names = [name for name in group if name not in _SCHEDULED_KEYS]
        values["groups"].append({n: group[n] for n in names if isinstance(group[n], int | float)})
    return values, tensors


def load_optimizer_state(
    optimizer: Optimizer,
    parameters: Sequence[Tensor],
    values: Mapping[str, Any],
    tensors: Mapping[str, Mapping[str, Tensor]],
) -> None:
    """Restore the result of `dump_optimizer_state`, with `tensors` grouped by index."""
    for group, saved in zip(optimizer.param_groups, values.get("groups", ()), strict=False):
        group.update(saved)
    has_device_scalars = any(
        group.get("fused") or group.get("capturable") for group in optimizer.param_groups
    )
    for index, state in values.get("state", {}).items():
        optimizer.state[parameters[int(index)]].update(state)
    for index, state in tensors.items():
        parameter = parameters[int(index)]
        for name, value in state.items():
            if name != "step" and value.shape == parameter.shape:
                # Fused kernels index raw memory, so moments must match the parameter's strides.
                restored = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            else:
                device = parameter.device if value.dim() or has_device_scalars else value.device
                restored = value.to(device, copy=True)
            optimizer.state[parameter][name] = restored
