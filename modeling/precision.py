"""Lower precisions for inference, which are faster and change the results slightly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUTanh, QuickGELUActivation

PRECISIONS = ("fp32", "bf16", "int8")
# Without VNNI, a CPU adds two products of 8-bit numbers in 16 bits, so one side must give up a bit.
MAX_QUANTIZED_WEIGHT = 63
MIN_QUANTIZED_IN_FEATURES = 256  # Below it, rounding the inputs takes longer than the product saves.


class Int8Linear(nn.Linear):
    """Multiplies 8-bit integers through oneDNN. Each token and each output has a range of its own, so a result does
    not depend on the batch. It keeps the weights that it was given, and saves those."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias, weight = linear.weight, linear.bias, linear.weight.detach()
        self.scales = weight.abs().amax(1).clamp_min(1e-12) / MAX_QUANTIZED_WEIGHT
        self.zero_points = torch.zeros_like(self.scales, dtype=torch.long)
        integers = (weight / self.scales[:, None]).round_()
        self.packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)
        self.row_sums = integers.sum(1) * self.scales
        self.float_bias = torch.zeros_like(self.scales) if self.bias is None else self.bias.detach()

    def forward(self, hidden_states: Tensor) -> Tensor:
        # FBGEMM rounds a row in one pass, and appends its scale and its minimum as two floats.
        rows = torch.ops.quantized.embedding_bag_byte_prepack(hidden_states.detach().reshape(-1, self.in_features))
        levels, ranges = rows[:, :-8].contiguous(), rows[:, -8:].clone(memory_format=torch.contiguous_format)
        scale, minimum = ranges.view(torch.float32).split(1, dim=1)
        product = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(self.float_bias, product, scale, out=product).addcmul_(minimum, self.row_sums)
        return product.view(*hidden_states.shape[:-1], self.out_features)


class InPlaceGELU(nn.Module):
    """For CLIP's quick form, or for SigLIP's by tanh, which is slow and within 0.0005 of the true GELU."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original, self.quick = original, isinstance(original, QuickGELUActivation)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return (
            F.silu(hidden_states.mul_(1.702), inplace=True).div_(1.702)
            if self.quick
            else torch.ops.aten.gelu_(hidden_states)
        )


def set_precision(model: nn.Module, precision: str) -> None:
    """Converts `model` in place to `precision`, from any of `PRECISIONS`.

    The temperature stays in fp32. In int8, so do the PDEs, the heads and the other layers outside a stack.
    """
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if precision == "int8" and any(weight.device.type != "cpu" for weight in model.parameters()):
        raise ValueError("precision='int8' needs a model on the CPU")
    set_weight_dtype(model, torch.bfloat16 if precision == "bf16" else torch.float32)
    for stack in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for parent in [module for module in stack.modules() if not isinstance(module, InPlaceGELU)]:
            for name, layer in parent.named_children():
                setattr(parent, name, quantize_layer(layer) if precision == "int8" else dequantize_layer(layer))


def set_weight_dtype(model: nn.Module, dtype: torch.dtype) -> None:
    """Casts the weights. Their fp32 values are kept in host memory, so that the cast back to fp32 is exact."""
    originals: dict[str, Tensor] = vars(model).setdefault("_fp32_weights", {})
    for name, weight in model.named_parameters():
        if weight.dtype == dtype or (weight.ndim == 0 and dtype != torch.float32):
            continue
        if weight.dtype == torch.float32:
            originals[name] = weight.data.cpu()
        elif name in originals:
            original = originals.pop(name).to(weight.device)
            if torch.equal(original.to(weight.dtype), weight.data):  # Otherwise the weight has changed since.
                weight.data = original
        weight.data = weight.data.to(dtype)


def quantize_layer(layer: nn.Module) -> nn.Module:
    if type(layer) is nn.Linear and layer.in_features >= MIN_QUANTIZED_IN_FEATURES:
        return Int8Linear(layer)
    return InPlaceGELU(layer) if isinstance(layer, GELUTanh | QuickGELUActivation) else layer


def dequantize_layer(layer: nn.Module) -> nn.Module:
    if isinstance(layer, Int8Linear):
        linear = nn.Linear(layer.in_features, layer.out_features, device="meta")
        linear.weight, linear.bias = layer.weight, layer.bias
        return linear
    return layer.original if isinstance(layer, InPlaceGELU) else layer
