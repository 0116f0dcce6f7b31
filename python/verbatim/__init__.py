"""An LLM engine that gives the same request the same reply, to the last bit. Names follow vLLM's.

from verbatim import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
outputs = llm.generate(["The capital of France is"], SamplingParams(seed=1))
print(outputs[0].outputs[0].text)
"""

from verbatim._llm import LLM
from verbatim._native import VERSION
from verbatim._outputs import CompletionOutput, Logprob, RequestOutput
from verbatim._params import LoRARequest, SamplingParams

__version__ = VERSION
__all__ = ["LLM", "CompletionOutput", "LoRARequest", "Logprob", "RequestOutput", "SamplingParams"]
