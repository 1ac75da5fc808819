"""Defines the request fields that chat and completions share.

The names and docstrings of the nested structs are published in /openapi.json.
"""

from typing import Any, Literal

import msgspec

from treadle.engine.messages import KVTransferParams
from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams, check_integer
from treadle.server.endpoint import EndpointBody
from treadle.server.responses import Json


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(msgspec.Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class KvTransfer(msgspec.Struct):
    """vLLM's protocol between prefill and decode instances. A proxy passes it on unchanged."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: str | None = None  # here, the secret that claims the blocks
    remote_host: str | None = None
    remote_port: int | None = None

    def to_engine_params(self) -> KVTransferParams | None:
        """Return where to fetch the prompt's KV blocks, or None if they are to be computed here."""
        if not (self.do_remote_prefill and self.remote_host):
            return None
        port = check_integer("kv_transfer_params", self.remote_port, 1, 65535)
        return KVTransferParams(self.remote_host[:256], port, (self.remote_engine_id or "")[:256])

    @staticmethod
    def format_engine_params(params: KVTransferParams) -> Json:
        """Return the `kv_transfer_params` with which a decode instance can fetch these blocks."""
        fields = KvTransfer(
            do_remote_decode=False,
            do_remote_prefill=True,
            remote_engine_id=params.secret,
            remote_host=params.host,
            remote_port=params.port,
        )
        return msgspec.structs.asdict(fields) | {"remote_block_ids": list(range(params.num_blocks))}


class OpenAIBody(EndpointBody, kw_only=True):
    """Holds the fields that chat and completions share, vLLM's extensions among them."""

    stream_options: StreamOptions | None = None
    echo: bool | None = None
    cache_salt: str | None = None
    kv_transfer_params: KvTransfer | None = None

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    # These are declared only so that they can be refused.
    guided_grammar: Any = None
    suffix: Any = None
    functions: Any = None

    def resolve_structured_outputs(self) -> tuple[str, StructuredOutputsParams | None]:
        """Return the name of the field that constrains the answer, and its constraint.

        Returns ("", None) if no field does, and raises RequestError if several do.
        """
        constraints: dict[str, Json] = {}  # arguments of StructuredOutputsParams, by field
        for kind in ("json", "regex", "choice"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                constraints[f"guided_{kind}"] = {kind: value}
        if self.structured_outputs:
            constraints["structured_outputs"] = msgspec.structs.asdict(self.structured_outputs)
        match self.response_format:
            case ResponseFormat("json_object"):
                constraints["response_format"] = {"json_object": True}
            case ResponseFormat("json_schema", NamedSchema(schema)):
                constraints["response_format"] = {"json": schema or {}}
            case ResponseFormat("json_schema"):
                raise RequestError("response_format lacks its json_schema.", "response_format")
        if not constraints:
            return "", None
        field, arguments = next(iter(constraints.items()))
        if len(constraints) > 1:
            raise RequestError(f"Give only one of {' and '.join(constraints)}.", field)
        if arguments.get("choice") == []:
            raise RequestError(f"{field} has nothing to choose from.", field)
        return field, StructuredOutputsParams(**arguments)

    @property
    def needs_grammar(self) -> bool:
        _, structured_outputs = self.resolve_structured_outputs()
        return structured_outputs is not None
