"""Compiles a request's structured output and tools into one grammar."""

import threading
from dataclasses import replace

from treadle.engine.messages import GrammarMatcher
from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams
from treadle.text.grammar import write_grammar
from treadle.text.grammar_compiler import GrammarCompiler
from treadle.text.markup import OutputSpec


def compile_constraint(
    compiler: GrammarCompiler,
    output_spec: OutputSpec,
    structure: StructuredOutputsParams | None,
    field: str,
    strict: bool,
    cancelled: threading.Event | None,
) -> tuple[GrammarMatcher, list[str]]:
    """Return the grammar's matcher, and a phrase for each thing that it leaves unenforced.

    If the structure is `strict`, all of it must be enforced. Compiling can take seconds, without
    the GIL. A RequestError names `field`, or else `tools`.
    """
    is_text = structure and (structure.regex or structure.choice or structure.grammar)
    try:
        grammar = write_grammar(output_spec, structure)
        is_json = output_spec.must_call or not is_text
        return compiler.compile(grammar, is_json=is_json, cancelled=cancelled), []
    except (ValueError, TypeError) as error:
        if output_spec.tools and not output_spec.must_call:  # is it the structure's fault?
            without_tools = replace(output_spec, tools=())
            compile_constraint(compiler, without_tools, structure, field, strict, cancelled)
        field = "tools" if output_spec.tools else field
        raise RequestError(f"{field} cannot be enforced: {error}.", field) from None
