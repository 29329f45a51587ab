"""Checking that replies can be held to a format, with no model and no risk to the caller.

llguidance can overflow its stack on a large format, or work on one for minutes. So such a format is
first compiled in a process of its own, which is this module run as a program.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache

from llguidance import LLTokenizer

from etude.core.formats import OutputFormat, ReplyMarkup
from etude.sampler.grammar import compile_grammar

MAX_FORMAT_CHARACTERS = 100_000
SMALL_FORMAT_CHARACTERS = 1000
TRIAL_SECONDS = 2
"""Of processor time, so a busy machine refuses nothing more."""
TRIAL_STACK_BYTES = 1 << 21
"""No more than any thread has that will compile the format again."""


def check_format(output_format: OutputFormat) -> None:
    """Raise ValueError unless replies can be held to the format."""
    if (length := len(output_format.text)) > MAX_FORMAT_CHARACTERS:
        limit = f"{MAX_FORMAT_CHARACTERS:,}"
        raise ValueError(f"it has {length:,} characters, and the limit is {limit}")
    if fault := _find_fault(output_format):
        raise ValueError(fault)


def fits(output_format: OutputFormat, text: str) -> bool:
    """Whether a text is a whole answer. JSON must be laid out as the sampler writes it."""
    check_format(output_format)
    matcher = compile_grammar(_bytes_tokenizer(), output_format, ReplyMarkup())
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


@lru_cache(1024)
def _find_fault(output_format: OutputFormat) -> str:
    if len(output_format.text) <= SMALL_FORMAT_CHARACTERS:
        return _try_compiling(output_format)
    from etude.system.process import python_module  # which the trial itself does without

    given = json.dumps([output_format.kind, output_format.text]).encode()
    trial = subprocess.run(python_module(__name__), input=given, capture_output=True, check=False)
    if trial.returncode == -signal.SIGXCPU:
        return f"it takes over {TRIAL_SECONDS} s to compile"
    if -trial.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):
        return "it is too large, or nested too deeply"
    trial.check_returncode()
    return str(json.loads(trial.stdout))


def _try_compiling(output_format: OutputFormat) -> str:
    try:
        compile_grammar(_bytes_tokenizer(), output_format, ReplyMarkup())
    except ValueError as error:
        return str(error)
    except RecursionError:
        return "it is too large, or nested too deeply"
    return ""


@cache
def _bytes_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


def _run_trial() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (TRIAL_SECONDS, TRIAL_SECONDS + 1))
    output_format = OutputFormat(*json.load(sys.stdin))
    threading.stack_size(TRIAL_STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(_try_compiling(output_format)))).start()


if __name__ == "__main__":
    _run_trial()
