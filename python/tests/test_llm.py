"""The package on the tiny models: `python -m unittest discover python/tests`."""

import json
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from typing import Any

import numpy

from verbatim import LLM, LoRARequest, SamplingParams

TESTDATA = Path(__file__).resolve().parents[2] / "testdata"
LLAMA, HALF, ADAPTER = (TESTDATA / name for name in ("models/llama", "models/llama-f16", "adapters/llama"))
PROMPTS = [[5, 6, 7], [9] * 70]
SAMPLED = SamplingParams(n=3, seed=1, max_tokens=12, logprobs=2, ignore_eos=True, receipt=False)


def load(model: Path, **options: Any) -> LLM:
    return LLM(model, backend="cpu", threads=1, **options)


def arrays(folder: Path) -> dict[str, Any]:
    """Of a checkpoint in f16."""
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = {name: entry for name, entry in json.loads(data[8:start]).items() if name != "__metadata__"}
    return {
        name: numpy.frombuffer(data[start:][slice(*entry["data_offsets"])], "float16").reshape(entry["shape"]).copy()
        for name, entry in header.items()
    }


class Package(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        os.environ["VERBATIM_CACHE"] = str(self.folder / "cache")

    def test_sampled_logprobs_equal_scored_ones(self) -> None:
        llm = load(LLAMA, bits=4)
        outputs = llm.generate(PROMPTS, SAMPLED)
        self.assertEqual(outputs, llm.generate(PROMPTS[0], SAMPLED) + llm.generate(PROMPTS[1], SAMPLED))
        self.assertEqual(pickle.loads(pickle.dumps(outputs)), outputs)
        reply = outputs[1].outputs[2]
        (scored,) = llm.generate(PROMPTS[1] + reply.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=2))
        self.assertEqual((scored.prompt_logprobs or [])[70:], reply.logprobs)

    def test_processed_logprobs_are_those_of_what_was_sampled(self) -> None:
        params = SamplingParams(top_k=2, temperature=0.7, logprobs=3, logprobs_mode="processed", max_tokens=1)
        (first,) = load(LLAMA).generate(PROMPTS[0], params)[0].outputs[0].logprobs or []
        self.assertAlmostEqual(sum(math.exp(entry.logprob) for entry in first.values()), 1, places=5)

    def test_a_chats_receipt_replays_through_the_command(self) -> None:
        for source in (LLAMA, TESTDATA / "text"):
            shutil.copytree(source, self.folder / "model", dirs_exist_ok=True)
        (output,) = load(self.folder / "model").chat([{"role": "user", "content": "Hi"}], SamplingParams(n=2))
        command = [sys.executable, "-m", "verbatim", "replay", "-", "--backend", "cpu"]
        said = subprocess.run(command, input=json.dumps(output.outputs[1].receipt), text=True, capture_output=True)
        self.assertEqual((said.returncode, said.stdout[:9]), (0, "confirmed"), said)

    def test_new_tensors_equal_a_fresh_start_on_them(self) -> None:
        llm, weights = load(HALF), arrays(HALF)
        fingerprint, before = llm.fingerprint, llm.generate(PROMPTS, SAMPLED)
        llm.update_weights({name: array * 2 for name, array in weights.items()})
        self.assertNotEqual(llm.fingerprint, fingerprint)
        self.assertNotEqual(llm.generate(PROMPTS, SAMPLED), before)
        llm.update_weights(weights.items())
        with self.assertRaisesRegex(ValueError, "model.norm.weight is missing"):
            llm.update_weights({name: array for name, array in weights.items() if name != "model.norm.weight"})
        for array in weights.values():
            array[...] = 0
        llm.sleep()
        llm.wake_up()
        self.assertEqual((llm.fingerprint, llm.generate(PROMPTS, SAMPLED)), (fingerprint, before))

        llm.sleep(2)
        with self.assertRaisesRegex(RuntimeError, "call that again"):
            llm.wake_up()
        llm.update_weights(HALF)
        llm.wake_up()
        self.assertEqual((llm.fingerprint, llm.generate(PROMPTS, SAMPLED)), (fingerprint, before))

    def test_each_prompt_may_have_its_own_adapter(self) -> None:
        llm = load(LLAMA)
        mixed = llm.generate(PROMPTS, SAMPLED, lora_request=[LoRARequest("tuned", 1, ADAPTER), None])
        self.assertEqual(
            mixed, load(LLAMA, lora=ADAPTER).generate(PROMPTS[0], SAMPLED) + llm.generate(PROMPTS[1], SAMPLED)
        )
        llm.unload_lora("tuned")
        with self.assertRaisesRegex(ValueError, "no model or adapter"):
            llm.generate(PROMPTS, lora_request="tuned")

    def test_mistakes_are_named(self) -> None:
        with self.assertRaisesRegex(ValueError, "--bitz"):
            load(LLAMA, bitz=4)
        with self.assertRaises(OSError):
            load(self.folder)
        with self.assertRaisesRegex(ValueError, "request 1: .*top_p"):
            load(LLAMA).generate(PROMPTS, [SamplingParams(), SamplingParams(top_p=7)])

    def test_more_prompts_than_the_queue_holds_wait_their_turn(self) -> None:
        outputs = load(LLAMA, parallel=2, max_queue=0).generate([[5]] * 20, SAMPLED)
        self.assertEqual(outputs, outputs[:1] * 20)

    def test_ctrl_c_ends_a_long_call_from_which_other_threads_are_not_shut_out(self) -> None:
        # A shell's background job inherits an ignored SIGINT.
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        llm, started = load(LLAMA), time.monotonic()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with self.assertRaises(KeyboardInterrupt):
            llm.generate([[5]] * 200, SamplingParams(max_tokens=None, ignore_eos=True))
        self.assertEqual(len(llm.generate([5])), 1)
        self.assertLess(time.monotonic() - started, 10)
