"""Compiles a request's structured output and tools into one grammar."""

import json
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import replace

from treadle.engine.messages import GrammarMatcher
from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams
from treadle.text.grammar import arguments_schema, write_grammar
from treadle.text.grammar_compiler import GrammarCompiler
from treadle.text.lark import check_length
from treadle.text.markup import OutputSpec
from treadle.text.schema_algebra import UNIONS
from treadle.text.schema_document import SchemaDocument
from treadle.text.schema_reduction import Reduction, Use

MAX_PHRASES = 16
MAX_NAME_LENGTH = 64  # characters of a tool's name, in a phrase
# The search for the keywords that llguidance refuses starts no compile beyond either of these.
MAX_RETRIES = 64
MAX_RETRY_SECONDS = 5
# Words from the errors that no leaving out of keywords should hide.
FINAL_CAUSES = (
    *("nsatisfiable", "no text fits", "no value fits", "needs more than", "has not answered"),
    *("cancelled", "unclosed", "unopened", "count range", "class range", "missing expression"),
)


def compile_constraint(
    compiler: GrammarCompiler,
    output_spec: OutputSpec,
    structure: StructuredOutputsParams | None,
    field: str,
    strict: bool,
    cancelled: threading.Event | None,
) -> tuple[GrammarMatcher, list[str]]:
    """Return the grammar's matcher, and a phrase for each thing that it leaves unenforced.

    If the structure is `strict`, all of it must be enforced. Compiling can take seconds, mostly
    without the GIL. A RequestError names `field`, or else `tools`.
    """
    try:
        return _Constraint(compiler, output_spec, structure, field, strict, cancelled).compile()
    except (ValueError, TypeError, RecursionError) as error:
        if structure and output_spec.tools and not output_spec.must_call:  # is it at fault?
            without_tools = replace(output_spec, tools=())
            compile_constraint(compiler, without_tools, structure, field, strict, cancelled)
        field = "tools" if output_spec.tools else field
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise RequestError(f"{field} cannot be enforced: {cause}.", field) from None


class _Constraint:
    """Compiles one request's schemas, with as many of their keywords as llguidance takes."""

    def __init__(
        self,
        compiler: GrammarCompiler,
        output_spec: OutputSpec,
        structure: StructuredOutputsParams | None,
        field: str,
        strict: bool,
        cancelled: threading.Event | None,
    ) -> None:
        self._compiler = compiler
        self._output_spec = output_spec
        self._structure = None if output_spec.must_call else structure
        self._field = field
        self._strict = strict
        self._cancelled = cancelled
        self._doubtful: list[Use] = []  # in the latest grammar that was written
        self._answer = None
        if self._structure and self._structure.json is not None:
            self._answer = SchemaDocument(self._structure.json)
        self._tools = {
            index: SchemaDocument(arguments_schema(tool))
            for index, tool in enumerate(output_spec.tools)
            if tool.strict or output_spec.must_call or structure
        }
        check_length(sum(doc.length for doc in (self._answer, *self._tools.values()) if doc))

    def compile(self) -> tuple[GrammarMatcher, list[str]]:
        """Return the matcher and the phrases.

        If llguidance refuses the grammar, every doubtful keyword is dropped, and then as many as
        possible are put back, by halves.
        """
        try:
            return self._compile_without(())
        except RequestError as error:
            if not self._doubtful or any(cause in str(error) for cause in FINAL_CAUSES):
                raise
        suspects = sorted(dict.fromkeys(self._doubtful), key=lambda use: use.keyword)
        dropped = set(suspects)
        best = self._compile_without(dropped)
        # A union goes first, or what it holds would pass only because it is not there.
        unions = [use for use in suspects if use.keyword in UNIONS]
        pending = deque(filter(None, [unions, [u for u in suspects if u.keyword not in UNIONS]]))
        deadline = time.monotonic() + MAX_RETRY_SECONDS
        for _ in range(MAX_RETRIES):
            if not pending or time.monotonic() > deadline:
                break
            uses = pending.popleft()
            try:
                best = self._compile_without(dropped.difference(uses))
                dropped.difference_update(uses)
            except RequestError:
                if self._cancelled and self._cancelled.is_set():
                    raise
                if middle := len(uses) // 2:
                    pending += (uses[:middle], uses[middle:])
        return best

    def _compile_without(self, dropped: Collection[Use]) -> tuple[GrammarMatcher, list[str]]:
        """Return the matcher and the phrases for the schemas less some of their keywords."""
        spec, structure = self._output_spec, self._structure
        self._doubtful = []
        doubtful: list[Use] = []
        phrases: list[str] = []
        if self._answer:
            reduction = Reduction(self._answer, dropped, is_flat=False)
            if self._strict and reduction.losses:
                lost = "; ".join(_shortened(_phrases("its schema", reduction)))
                raise RequestError(f"it is strict, and no grammar can check {lost}")
            structure = StructuredOutputsParams(json=reduction.schema)
            phrases += _phrases(self._field, reduction)
            doubtful += [] if self._strict else reduction.doubtful
        tools = list(spec.tools)
        call_format = spec.markup.tool_call_format
        is_flat = bool(call_format and call_format.argument_syntax)
        num_steps = 0
        for index, document in self._tools.items():
            owner = f"tool {json.dumps(tools[index].name[:MAX_NAME_LENGTH])}"
            try:
                reduction = Reduction(document, dropped, is_flat, num_steps)
            except RequestError as error:
                raise RequestError(f"in {owner}, {error}") from None
            num_steps = reduction.num_steps
            tools[index] = replace(tools[index], parameters={"type": "object", **reduction.schema})
            phrases += _phrases(owner, reduction)
            doubtful += reduction.doubtful
        self._doubtful = doubtful
        grammar = write_grammar(replace(spec, tools=tuple(tools)), structure)
        is_text = structure and (structure.regex or structure.choice or structure.grammar)
        matcher = self._compiler.compile(grammar, is_json=not is_text, cancelled=self._cancelled)
        return matcher, _shortened(phrases)


def _phrases(owner: str, reduction: Reduction) -> list[str]:
    """Return a phrase for each loss, with names quoted as JSON so that any text is safe in one."""
    return [
        f"{what} at property {json.dumps(path)} of {owner}" if path else f"{what} in {owner}"
        for path, what in reduction.losses
    ]


def _shortened(phrases: list[str]) -> list[str]:
    """Return at most MAX_PHRASES phrases, of which the last counts any that are left out."""
    if len(phrases) <= MAX_PHRASES:
        return phrases
    return [*phrases[: MAX_PHRASES - 1], f"{len(phrases) - MAX_PHRASES + 1:,} more"]
