"""Write tests/fixtures/mxfp8.safetensors, with ml_dtypes as the outside E4M3 encoder."""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn


def encode(values):
    """Codes, with NaN as 7F. ml_dtypes turns overflow into NaN, so it is clamped first."""
    codes = np.clip(values, -448, 448).astype(E4M3).view(np.uint8)
    return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)


def scales(largest):
    """The least e with 2^(e - 127) >= largest / 448, the product taken in FP32."""
    needed = largest.astype(np.float32) * np.float32(1 / 448)
    return np.clip(np.ceil(np.log2(needed.astype(np.float64))) + 127, 0, 254)


def emulate(matrix):
    """Quantise and decode along the last axis."""
    blocks = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 32))).reshape(len(matrix), -1, 32)
    scale = 2.0 ** (scales(np.abs(blocks).max(-1, keepdims=True)) - 127)
    decoded = encode(blocks / scale).view(E4M3).astype(np.float64) * scale
    return decoded.reshape(len(matrix), -1)[:, : matrix.shape[1]]


def products(x, w, dy):
    return emulate(x) @ emulate(w).T, emulate(dy) @ emulate(w.T).T, emulate(dy.T) @ emulate(x.T).T


def main():
    every = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(np.float64)
    alone = scales(np.nan_to_num(np.abs(every), nan=0, posinf=np.inf))
    beside_448 = scales(np.fmax(np.abs(every), 448))
    result = {
        "alone.scales": alone.astype(np.uint8),
        "alone.codes": encode(every / 2.0 ** (alone - 127)),
        "beside_448.codes": encode(every / 2.0 ** (beside_448 - 127)),
    }

    random = np.random.default_rng(0)

    def matrix(*shape):
        values = random.normal(size=shape) * 2.0 ** random.integers(-14, 1, shape)
        return values.astype(BF16).astype(np.float64)

    x, dy, w = matrix(70, 40), matrix(70, 36), matrix(2, 36, 40)
    whole = products(x, w[0], dy)
    parts = [products(x[rows], w[e], dy[rows]) for e, rows in enumerate([slice(37), slice(37, 70)])]
    result |= {name: t.astype(BF16) for name, t in (("x", x), ("dy", dy), ("w", w))}
    for i, name in enumerate(("y", "dx", "dw")):
        result[f"linear.{name}"] = whole[i].astype(np.float32)
        result[f"experts.{name}"] = np.concatenate([part[i] for part in parts]).astype(np.float32)
    save_file(result, Path(__file__).resolve().parents[1] / "fixtures" / "mxfp8.safetensors")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
