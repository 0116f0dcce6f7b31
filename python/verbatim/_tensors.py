"""The bytes of torch's tensors and of arrays, with neither library imported unless it is in use."""

import sys
from typing import Any

SAFETENSORS_TYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": "F8_E4M3",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint32": "U32",
}


def describe(name: str, tensor: Any, dtype: str | None) -> tuple[str, str, list[int], object]:
    """Its name, type, shape and bytes. Floats become `dtype`. A contiguous tensor on the host is not copied."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        tensor = tensor.detach()
        if dtype is not None and tensor.is_floating_point():
            tensor = tensor.to(getattr(torch, dtype))
        data = tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    else:
        import numpy

        tensor = numpy.asarray(tensor, order="C")
        if dtype is not None and tensor.dtype.kind == "f":
            tensor = tensor.astype(dtype, copy=False)
        data = tensor.reshape(-1).view(numpy.uint8)
    kind = str(tensor.dtype).removeprefix("torch.")
    if kind not in SAFETENSORS_TYPES:
        raise ValueError(f"{name} has the type {kind}, and must have one of {', '.join(SAFETENSORS_TYPES)}")
    return name, SAFETENSORS_TYPES[kind], list(tensor.shape), data
