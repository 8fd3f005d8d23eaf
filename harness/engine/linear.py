"""Linear layers through oneDNN on a CPU: with prepacked weights, a few rows cost no more than one."""

import torch
import torch.nn.functional as F

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_TYPICAL_ROWS = 4
_ROUTER_NAMES = {"gate", "router"}  # models read these layers' weights directly


def _suits_onednn(weight: torch.Tensor) -> bool:
    return _HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32


def _onednn_linear(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], "")


def plain_linear(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """For weights that are not prepacked, such as experts', which must run alike wherever they are kept."""
    return _onednn_linear(states, weight, bias) if _suits_onednn(weight) else F.linear(states, weight, bias)


class PackedLinear(torch.nn.Module):
    """Stands in for a Linear. No gradient flows through it."""

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self.bias = None if linear.bias is None else linear.bias.detach()

    @property
    def weight(self) -> torch.Tensor:
        """An unpacked copy."""
        return self.packed.to_dense()

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return _onednn_linear(states, self.packed, self.bias)


def prepack_linears(model: torch.nn.Module) -> None:
    """Replaces the float32 linear layers that are on the CPU, one by one, so that none is held twice for long."""
    for name in [name for name, module in model.named_modules() if _can_prepack(name, module)]:
        linear = model.get_submodule(name)
        assert isinstance(linear, torch.nn.Linear)
        model.set_submodule(name, PackedLinear(linear))


def _can_prepack(name: str, module: torch.nn.Module) -> bool:
    return (
        isinstance(module, torch.nn.Linear)
        # A subclass may compute something else; Falcon's does not.
        and type(module).__name__ in ("Linear", "FalconLinear")
        and _suits_onednn(module.weight)
        and not _ROUTER_NAMES & set(name.split("."))
        and not hasattr(module, "_hf_hook")  # accelerate moves this layer's weights itself
    )
