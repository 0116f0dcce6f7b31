#!/usr/bin/env python3
"""Write ggml's codebooks for the loader, and hashes of what the `gguf` package makes of random blocks of each type."""

import hashlib
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
WEIGHTS = 1 << 19
TYPES = (
    "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS IQ1_M "
    "MXFP4 NVFP4"
)


def codebook(name: str) -> bytes:
    """Each entry's places in the type's list of values, packed into 16 bits."""
    kind: Any = getattr(gguf.quants, name)
    kind.init_grid()
    places = np.searchsorted(np.array(kind.grid_map), kind.grid.reshape(kind.grid_shape))
    bits = 2 if places.shape[1] == 8 else 3
    return bytes((places << bits * np.arange(places.shape[1])).sum(axis=1).astype("<u2").tobytes())


def decoded_hash(name: str) -> str:
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    length = WEIGHTS // weights * size
    noise = b"".join(hashlib.sha256(counter.to_bytes(4, "little")).digest() for counter in range(length // 32 + 1))
    blocks = np.frombuffer(noise[:length], dtype=np.uint8).reshape(-1, size).copy()
    if name == "NVFP4":
        # Its scales are unsigned.
        blocks[:, :4] &= 0x7F
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(blocks, kind).astype("<f4")
    # NaNs differ in their payloads.
    values[np.isnan(values)] = np.inf
    return hashlib.sha256(values.tobytes()).hexdigest()


def main() -> None:
    books = [codebook(name) for name in ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"]]
    (ROOT / "crates/checkpoint/src/gguf/codebooks.bin").write_bytes(b"".join(books))
    hashes = {name: decoded_hash(name) for name in TYPES.split()}
    (ROOT / "testdata/gguf/blocks.json").write_text(json.dumps(hashes, indent=1) + "\n")


if __name__ == "__main__":
    main()
