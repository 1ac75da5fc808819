"""The fields that every dialect's body has."""

from typing import Any, Literal

import msgspec

from treadle.engine.messages import KVTransferParams
from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams, check_integer
from treadle.server.wire import ForModel, Json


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
    remote_engine_id: str | None = None  # here, the ticket's secret
    remote_host: str | None = None
    remote_port: int | None = None

    def ticket(self) -> KVTransferParams | None:
        if not (self.do_remote_prefill and self.remote_host):
            return None
        port = check_integer("kv_transfer_params", self.remote_port, 1, 65535)
        return KVTransferParams(self.remote_host[:256], port, (self.remote_engine_id or "")[:256])

    @staticmethod
    def write(ticket: KVTransferParams) -> Json:
        own = KvTransfer(False, True, ticket.secret, ticket.host, ticket.port)
        return msgspec.structs.asdict(own) | {"remote_block_ids": list(range(ticket.num_blocks))}


class Body(ForModel, kw_only=True):
    stream: bool | None = None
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
    guided_grammar: Any = None
    suffix: Any = None
    functions: Any = None

    def structure(self) -> tuple[str, StructuredOutputsParams | None]:
        """What the answer must be, and the field that says so."""
        given: dict[str, Json] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = msgspec.structs.asdict(self.structured_outputs)
        match self.response_format:
            case ResponseFormat("json_object"):
                given["response_format"] = {"json_object": True}
            case ResponseFormat("json_schema", NamedSchema(schema)):
                given["response_format"] = {"json": schema or {}}
            case ResponseFormat("json_schema"):
                raise RequestError("response_format lacks its json_schema.", "response_format")
        if len(given) > 1:
            raise RequestError(f"Give only one of {' and '.join(given)}.", next(iter(given)))
        for field, own in given.items():
            if own.get("choice") == []:
                raise RequestError(f"{field} has nothing to choose from.", field)
            return field, StructuredOutputsParams(**own)
        return "", None

    @property
    def is_constrained(self) -> bool:
        return self.structure()[1] is not None
