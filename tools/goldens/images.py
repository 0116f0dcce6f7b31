#!/usr/bin/env python3
"""Write testdata/images: small files of each kind with Pillow's pixels, and what transformers makes of noise.

usage: images.py      (needs: pip install -r requirements.txt)
"""

import hashlib
import io
import json
import random
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from transformers import Gemma4ImageProcessor, Idefics3ImageProcessor, Qwen2VLImageProcessor
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

FOLDER = Path(__file__).resolve().parents[2] / "testdata" / "images"
ORIENTATION = 0x0112
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN = {"patch_size": 16, "merge_size": 2, "size": {"shortest_edge": 65536, "longest_edge": 16777216}, **HALVES}
SMOL = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}, "resample": 1, **HALVES}
# The model type, the side of a token's square, the processor's settings, and the images' widths and heights.
CASES: list[tuple[str, int, dict[str, Any], list[tuple[int, int]]]] = [
    ("qwen3_5", 32, QWEN, [(640, 480), (1920, 1080), (1, 1), (50, 37), (336, 304), (17, 3400), (333, 1001)]),
    ("qwen3_5", 32, {**QWEN, "max_pixels": 100000}, [(1500, 1100), (4000, 21)]),
    ("qwen3_5", 32, {**QWEN, "resample": 2}, [(401, 297), (90, 120)]),
    ("gemma4", 48, {}, [(640, 480), (1920, 1080), (1, 1), (37, 50), (9000, 3), (2, 700), (4032, 3024)]),
    ("gemma4", 48, {"max_soft_tokens": 70}, [(333, 1001)]),
    ("idefics3", 64, SMOL, [(640, 480), (64, 64), (333, 1001), (3000, 1), (2500, 2047)]),
    ("idefics3", 64, {**SMOL, "do_image_splitting": False}, [(640, 480)]),
    ("idefics3", 64, {**SMOL, "size": {"longest_edge": 512}}, [(1001, 333)]),
    ("idefics3", 64, {**SMOL, "size": {"longest_edge": 700}}, [(500, 901)]),
]


def digest(pixels: Any) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels, dtype=np.uint8).tobytes()).hexdigest()[:24]


def noise(width: int, height: int) -> Image.Image:
    """Each byte is a hash of its index. The tests have the same formula."""
    mixed = np.arange(width * height * 3, dtype=np.uint32) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
    return Image.fromarray((mixed >> 24).astype(np.uint8).reshape(height, width, 3))


def pictures(model_type: str, settings: dict[str, Any], image: Image.Image) -> list[Any]:
    """The tower's inputs, as rows of RGB bytes."""
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    settings = json.loads(json.dumps(settings))
    if model_type == "idefics3":
        return list(Idefics3ImageProcessor(**settings)([image], **raw).pixel_values[0].permute(0, 2, 3, 1))
    if model_type == "gemma4":
        made = Gemma4ImageProcessor(**settings)([image], **raw)
        columns, rows = (made.image_position_ids[0].max(0).values + 1).tolist()
        patches = made.pixel_values[0, : rows * columns].reshape(rows, columns, 16, 16, 3)
        return [patches.permute(0, 2, 1, 3, 4).reshape(rows * 16, columns * 16, 3)]
    made = Qwen2VLImageProcessor(**settings)([image], **raw)
    _, rows, columns = made.image_grid_thw[0].tolist()
    patches = made.pixel_values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
    return [patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(rows * 16, columns * 16, 3)]


def resized() -> list[dict[str, Any]]:
    cases = []
    for model_type, side, settings, sizes in CASES:
        for width, height in sizes:
            made = [picture.numpy() for picture in pictures(model_type, settings, noise(width, height))]
            outcome = {"pictures": [len(made), made[0].shape[1], made[0].shape[0]], "sha256": digest(np.stack(made))}
            cases.append({"model_type": model_type, "side": side, "settings": settings, "size": [width, height]})
            cases[-1].update(outcome)
    return cases


def sized() -> list[list[int]]:
    """A width and a height; the same after Qwen's and Gemma's sizing; SmolVLM's columns and rows of tiles."""
    draw, tiler, rows = random.Random(1), Idefics3ImageProcessor(**SMOL), []
    tiler.resize = lambda _, size, resample: size
    for index in range(300):
        # Round lengths meet the ties, and the quotients that fall just short of a whole number.
        step = [1, 16, 100][index % 3]
        width, height = (step * draw.randint(1 + 40 // step, draw.choice([700, 8000]) // step) for _ in range(2))
        first = get_resize_output_image_size(torch.empty(height, width, device="meta"), 2048)
        tiled = tiler.resize_for_vision_encoder(torch.empty(first, device="meta"), 512)
        qwen = smart_resize(height, width, 32, 65536, 16777216)
        gemma = get_aspect_ratio_preserving_size(height, width, 16, 2520, 3)
        rows.append([width, height, *qwen[::-1], *gemma[::-1], tiled.width // 512, tiled.height // 512])
    return rows


def drawing() -> Image.Image:
    """With no symmetry, and with every degree of transparency."""
    rows, columns = np.mgrid[:21, :35]
    channels = [columns * 7, rows * 12, 255 - columns * 3 - rows * 5, np.minimum(255, (columns + rows * 35) // 2)]
    image = Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))
    ImageDraw.Draw(image).rectangle((3, 2, 12, 8), fill=(250, 240, 20, 255))
    return image


def saved(image: Image.Image, kind: str, orientation: int = 0, **options: Any) -> bytes:
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ORIENTATION] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def deep_interlaced_png(image: Image.Image) -> bytes:
    """Pillow writes neither 16-bit colour nor Adam7."""
    samples = (np.asarray(image).astype(np.uint16) * 256 + 200).astype(">u2")
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    rows = b"".join(b"\0" + row.tobytes() for x, y, across, down in passes for row in samples[y::down, x::across])
    header = struct.pack(">IIBBBBB", *image.size, 16, 6, 0, 0, 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def files() -> dict[str, bytes]:
    rgba = drawing()
    rgb, grey = rgba.convert("RGB"), rgba.convert("L")
    palette = rgb.quantize(16)
    animated: dict[str, Any] = {"save_all": True, "append_images": [ImageOps.invert(rgb)]}
    cmyk = Image.merge("CMYK", [*ImageOps.invert(rgb).split(), grey.point(lambda value: value // 2)])
    turned = Image.Exif()
    turned[ORIENTATION] = 6
    plain = saved(rgb, "PNG")
    return {
        "rgb.png": plain,
        "alpha.png": saved(rgba, "PNG"),
        "grey.png": saved(grey, "PNG"),
        "grey-alpha.png": saved(rgba.convert("LA"), "PNG"),
        "grey-16.png": saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 256 + 200), "PNG"),
        "one-bit.png": saved(grey.convert("1"), "PNG"),
        "palette.png": saved(palette, "PNG", transparency=bytes(range(0, 256, 16))),
        "colour-key.png": saved(rgb, "PNG", transparency=(250, 240, 20)),
        "interlaced-16.png": deep_interlaced_png(rgba),
        "animated.png": saved(rgb, "PNG", **animated),
        "exif-last.png": plain[:-12] + chunk(b"eXIf", turned.tobytes()[6:]) + plain[-12:],
        **{f"exif-{code}.png": saved(rgb, "PNG", code) for code in range(2, 9)},
        "palette.gif": saved(palette, "GIF", transparency=3, interlace=True),
        "animated.gif": saved(rgb, "GIF", **animated),
        "lossless.webp": saved(rgba, "WEBP", 8, lossless=True),
        "lossy.webp": saved(rgb, "WEBP"),
        "lossy-alpha.webp": saved(rgba, "WEBP"),
        "animated.webp": saved(rgb, "WEBP", lossless=True, **animated),
        "plain.jpg": saved(rgb, "JPEG", quality=90),
        "full-chroma.jpg": saved(rgb, "JPEG", quality=90, subsampling=0, restart_marker_blocks=2),
        "half-chroma.jpg": saved(rgb, "JPEG", quality=90, subsampling=1),
        "progressive.jpg": saved(rgb, "JPEG", quality=90, progressive=True),
        "grey.jpg": saved(grey, "JPEG", quality=90),
        "rgb.jpg": saved(rgb, "JPEG", quality=90, keep_rgb=True),
        "cmyk.jpg": saved(cmyk, "JPEG", quality=90),
        "exif-6.jpg": saved(rgb, "JPEG", 6, quality=90),
        "two-pictures.jpg": saved(rgb, "MPO", quality=90, **animated),
    }


def displayed(file: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":
        # Pillow would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def write_list(name: str, items: list[Any]) -> None:
    (FOLDER / name).write_text("[\n" + ",\n".join(json.dumps(item) for item in items) + "\n]\n")


def main() -> None:
    for folder in ["files", "displayed"]:
        (FOLDER / folder).mkdir(parents=True, exist_ok=True)
    for name, file in files().items():
        (FOLDER / "files" / name).write_bytes(file)
        displayed(file).save(FOLDER / "displayed" / f"{name}.ppm")
    circle = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(circle).circle((320, 240), 160, fill="red")
    circle.save(FOLDER / "circle.png", optimize=True)
    write_list("resized.json", resized())
    write_list("sized.json", sized())


if __name__ == "__main__":
    main()
