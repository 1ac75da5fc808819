"""Serve large language models on a CPU: fast, and with the same answer under any load."""

from treadle.errors import LoadError, RequestError, TreadleError
from treadle.llm.inputs import LoRARequest, TextPrompt, TokensPrompt
from treadle.llm.llm import LLM
from treadle.llm.outputs import CompletionOutput, Logprob, RequestOutput
from treadle.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "TreadleError",
]
