"""What vLLM's and FastDeploy's flags and values come to here."""

import re
from importlib import resources

_SECTIONS = resources.files(__package__).joinpath("foreign_flags.txt").read_text().split("\n\n")

# Flags that mean nothing here, by what follows them: nothing, one value, or several.
SWITCHES, _SINGLE, LISTS = ({f"--{name}" for name in own.split()[1:]} for own in _SECTIONS)
SWITCHES |= {name.replace("--", "--no-") for name in SWITCHES}
IGNORED = SWITCHES | _SINGLE | LISTS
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
RENAMED = {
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
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
}
# None leaves the flag out. A checkpoint says for itself whether it is FP8.
_VALUES: dict[str, dict[str, str | None]] = {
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


def our_value(name: str, value: str) -> str | None:
    if name.startswith("--max-") and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return str(int(float(size[1]) * {"k": 1e3, "K": 2**10, "m": 1e6, "M": 2**20}[size[2]]))
    return _VALUES.get(name, {}).get(value, value)
