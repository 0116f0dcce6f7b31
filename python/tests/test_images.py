"""Images in conversations, on a tiny vision model."""

import base64
import os
import shutil
import tempfile
import unittest
from pathlib import Path
from typing import Any

from PIL import Image

from verbatim import LLM, CompletionOutput, SamplingParams

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
FILES = TESTDATA / "images/files"


class Images(unittest.TestCase):
    def setUp(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        os.environ["VERBATIM_CACHE"] = str(folder / "cache")
        for part in "vision/qwen3_5_vl", "vision-text/tokenizer", "vision-text/qwen3_5_vl":
            shutil.copytree(TESTDATA / part, folder / "model", dirs_exist_ok=True)
        self.llm = LLM(folder / "model", backend="cpu", threads=1)

    def reply(self, image: Any, kind: str = "image") -> CompletionOutput:
        content = [{"type": kind, kind: image}, {"type": "text", "text": "What is it?"}]
        params = SamplingParams(seed=1, max_tokens=4, logprobs=0, receipt=False)
        return self.llm.chat([{"role": "user", "content": content}], params)[0].outputs[0]

    def test_every_form_of_an_image_gives_one_reply(self) -> None:
        replies: list[CompletionOutput] = []
        for path in (FILES / name for name in ["exif-6.png", "palette.png", "grey-16.png", "lossless.webp"]):
            url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
            expected = self.reply({"url": url}, "image_url")
            with Image.open(path) as opened:
                for form in path, path.read_bytes(), url, opened:
                    self.assertEqual(self.reply(form), expected, (path.name, type(form)))
                self.assertEqual(self.reply(opened, "image_pil"), expected)
            self.assertNotIn(expected, replies)
            replies.append(expected)

    def test_a_string_is_never_opened(self) -> None:
        with self.assertRaisesRegex(ValueError, "no path is opened"):
            self.reply(str(FILES / "rgb.png"))
        with self.assertRaisesRegex(TypeError, "not a list"):
            self.reply([1, 2])
