"""Images in conversations, as Python programs hold them."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The modes of Pillow that a PNG holds as they are.
PNG_MODES = {"1", "L", "LA", "I;16", "P", "RGB", "RGBA"}


def with_data_urls(message: Any) -> Any:
    """The message, with each image that is bytes, a `Path` or Pillow's in the chat API's form."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list | tuple):
        return message
    return {**message, "content": [_part(part) for part in message["content"]]}


def _part(part: Any) -> Any:
    """`image` is transformers' name for the type and its field, and `image_pil` is vLLM's."""
    if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_pil"):
        return part
    rest = dict(part)
    image = rest.pop(rest.pop("type"), None)
    if image is None:
        return part
    url = image if isinstance(image, str) else "data:;base64," + base64.b64encode(_file(image)).decode()
    return {**rest, "type": "image", "image": url}


def _file(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, os.PathLike):
        return Path(image).read_bytes()
    if not hasattr(image, "getexif"):
        raise TypeError(f"an image is bytes, a Path, a data: URL or Pillow's, and not a {type(image).__name__}")
    file, exif = io.BytesIO(), image.getexif()
    (image if image.mode in PNG_MODES else image.convert("RGBA")).save(file, "PNG", exif=exif, compress_level=1)
    return file.getvalue()
