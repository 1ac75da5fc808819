"""Compiles requests' grammars again inside a replica, while its other requests go on."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from treadle.engine.core import OutputCallback
from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, Request
from treadle.errors import TreadleError
from treadle.kv_transfer.deferred import DeferredRequests
from treadle.text.grammar_compiler import GrammarCompiler

MAX_CONCURRENT_COMPILES = 4


@dataclass
class _Compile:
    """Holds the requests that wait for one compile, which is cancelled once none is left."""

    request_ids: set[int]
    cancelled: threading.Event = field(default_factory=threading.Event)


class GrammarQueue:
    """Sends an engine requests once their grammar has compiled, and passes aborts on to it."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        send: Callable[[AddRequests | AbortRequests], None],
        on_outputs: OutputCallback,
    ) -> None:
        self._compiler = compiler
        self._on_outputs = on_outputs
        self._deferred = DeferredRequests(send, MAX_CONCURRENT_COMPILES)
        self._compiles: dict[int, _Compile] = {}  # by request id

    def add(self, requests: list[Request], grammar: str, is_json: bool) -> None:
        """Queue a compile for requests that share a grammar which the server has compiled once."""
        job = _Compile({request.id for request in requests})
        self._compiles |= dict.fromkeys(job.request_ids, job)
        self._deferred.add(requests, partial(self._compile, requests, grammar, is_json, job))

    def abort(self, request_ids: list[int]) -> None:
        """Abort requests wherever they are, and cancel any compile that only they waited for."""
        self._deferred.abort(AbortRequests(request_ids))
        for request_id in request_ids:
            if job := self._compiles.pop(request_id, None):
                job.request_ids.remove(request_id)
                if not job.request_ids:
                    job.cancelled.set()

    def _compile(
        self, requests: list[Request], grammar: str, is_json: bool, job: _Compile
    ) -> AddRequests:
        """Return the requests with their grammar. If it fails to compile, fail them instead."""
        try:
            matcher = self._compiler.compile(
                grammar, is_json=is_json, cancelled=job.cancelled, trusted=True
            )
        except Exception as error:
            failure = TreadleError(str(error))
            self._on_outputs([EngineOutput(request.id, error=failure) for request in requests])
            return AddRequests([])
        finally:
            for request in requests:
                self._compiles.pop(request.id, None)
        return AddRequests([replace(request, grammar_matcher=matcher) for request in requests])
