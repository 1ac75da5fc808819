"""Serve large language models on a CPU: fast, and with the same answer under any load."""

from treadle.errors import LoadError, RequestError, TreadleError
from treadle.llm import LLM, CompletionOutput, Logprob, RequestOutput
from treadle.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "LoadError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TreadleError",
]
