"""Lists the flags of vLLM and FastDeploy that Treadle ignores, refuses or translates."""

import re
from importlib import resources


def _read_ignored_flags() -> list[set[str]]:
    """Return the flags in each section of foreign_flags.txt, which starts with a [heading]."""
    text = resources.files(__package__).joinpath("foreign_flags.txt").read_text()
    return [{f"--{name}" for name in section.split()[1:]} for section in text.split("\n\n")]


# The ignored flags are grouped by what follows them: no value, one value, or several.
IGNORED_SWITCHES, _IGNORED_SINGLE_VALUES, IGNORED_LISTS = _read_ignored_flags()
IGNORED_SWITCHES |= {name.replace("--", "--no-") for name in IGNORED_SWITCHES}
IGNORED = IGNORED_SWITCHES | _IGNORED_SINGLE_VALUES | IGNORED_LISTS
# Each refused flag maps to what ignoring it would do, for the error message.
REFUSED = {
    **dict.fromkeys(
        (
            "--lora-modules",
            "--logits-processors",
            "--masked-token-ids",
            "--hf-config-path",
            "--watermark-config",
        ),
        "change the answers",
    ),
    **dict.fromkeys(
        ("--middleware", "--ssl-cert-reqs", "--uds"), "change who can reach the server"
    ),
}
# Each alias maps to its long flag. Text after a dot is a key in that flag's JSON value.
ALIASES = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "--spec-model": "--speculative-model",
    "--spec-tokens": "--num-speculative-tokens",
    "-ac": "--attention-config",
    "--splitwise-role": "--kv-role",
    "-h": "--help",
    "--enable-log-requests": "--log-requests",
    "--no-enable-log-requests": "--no-log-requests",
    "--disable-log-requests": "--no-log-requests",
    "--no-disable-log-requests": "--log-requests",
    "--enable-log-outputs": "--log-request-text",
    "--no-enable-log-outputs": "--no-log-request-text",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
}
# For each flag, this maps other engines' values to Treadle's. None leaves the flag out.
# The FP8 methods need no flag, because a checkpoint says for itself whether it is FP8.
_TRANSLATED_VALUES: dict[str, dict[str, str | None]] = {
    "--quantization": {
        **{"wint8": "int8", "wint4": "int4", "None": None},
        **dict.fromkeys(("fp8", "block_wise_fp8", "compressed-tensors", "inc", "ascend")),
    },
    "--kv-cache-dtype": {
        **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc"), "int8"),
        "bfloat16": None,
    },
    "--load-format": dict.fromkeys(("pt", "hf", "fastsafetensors", "runai_streamer", "mistral")),
    "--max-model-len": {"-1": None, "auto": None},
    "--kv-role": {
        "kv_producer": "prefill",
        "kv_consumer": "decode",
        "kv_both": "both",
        "mixed": None,
    },
    "--distributed-executor-backend": {"uni": None},
    "--speculative-model": {"[ngram]": None, "ngram": None},
    "--block-size": {"1": "16", "8": "16"},
}
_SIZE_SUFFIXES = {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}


def translate_value(flag_name: str, value: str) -> str | None:
    """Return Treadle's equivalent of a flag's value, or None if the flag should be left out.

    A size such as 32K is expanded for the --max-* flags. Any other value is returned unchanged.
    """
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)
    if size and flag_name.startswith("--max-"):
        number, suffix = size.groups()
        return str(int(float(number) * _SIZE_SUFFIXES[suffix]))
    return _TRANSLATED_VALUES.get(flag_name, {}).get(value, value)
