"""Faster equivalents of PyTorch's default kernels on a CPU. They apply to any architecture."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

MAX_PACKED_BYTES = 400_000_000  # Packed weights are a second copy, so a larger network is not packed.
MIN_ATTENTION_SPEEDUP = 1.3  # a margin over timing noise, so that all workers make the same choice


class FastCpuKernels(TorchFunctionMode):
    """A context in which the calls of `model` are redirected."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
        # oneDNN otherwise converts each weight matrix to its blocked layout on every call.
        is_packable = _supports_packing(model.dtype) and sum(w.nbytes for w in weights) <= MAX_PACKED_BYTES
        self.packed_weights = {w: torch.ops.mkldnn._reorder_linear_weight(w, 1024) for w in weights if is_packable}
        self.prefers_products: dict[tuple[int, ...], bool] = {}  # by attention shape; timed on first use

    def __torch_function__(self, function: Callable[..., Any], _: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is functional.linear and len(arguments) == 3 and arguments[1] in self.packed_weights:
            inputs, weight, bias = arguments
            return torch.ops.mkldnn._linear_pointwise(inputs, self.packed_weights[weight], bias, "none", [], "")
        if function is functional.scaled_dot_product_attention and _is_plain_attention(arguments, options):
            shape = (*arguments[0].shape[1:], *arguments[2].shape[1:])
            if shape not in self.prefers_products:
                samples = [values[:2] for values in arguments]
                fused, products = (_time_call(kernel, samples) for kernel in (function, compute_attention_by_products))
                self.prefers_products[shape] = fused > MIN_ATTENTION_SPEEDUP * products
            if self.prefers_products[shape]:
                return compute_attention_by_products(*arguments, scale=options.get("scale"))
        return function(*arguments, **options)


def _supports_packing(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _is_plain_attention(arguments: Any, options: dict[str, Any]) -> bool:
    """Return whether there is no mask, dropout or other option than `scale`."""
    has_options = any(isinstance(value, torch.Tensor) or value for name, value in options.items() if name != "scale")
    return len(arguments) == 3 and arguments[0].ndim == 4 and not has_options


def compute_attention_by_products(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *, scale: float | None = None
) -> torch.Tensor:
    """Take (images, heads, tokens, length) one image at a time, so that the attention weights stay in cache.

    On some processors the fused kernel does not use the bfloat16 instructions, whereas matrix products do.
    """
    queries = queries * (scale or queries.size(-1) ** -0.5)
    outputs = [(q @ k.mT).softmax(-1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.stack([output.transpose(0, 1) for output in outputs]).transpose(1, 2)


def _time_call(function: Callable[..., Any], arguments: list[torch.Tensor]) -> float:
    seconds = []
    for _ in range(4):
        start_time = time.thread_time()
        function(*arguments)
        seconds.append(time.thread_time() - start_time)
    return min(seconds)
