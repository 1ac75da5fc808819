"""Reads the quantization_config of a safetensors checkpoint, and refuses what cannot be run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from treadle.backends.quantized import E2M1_LEVELS, WHOLE_ROW, Factor, QuantScheme
from treadle.backends.weights import SCALE_GROUP
from treadle.checkpoint.config import Config
from treadle.checkpoint.fp8 import Fp8Config

MODELOPT_FILE = "hf_quant_config.json"  # older ModelOpt checkpoints have only this
INTEGER_BITS = (2, 4, 8)
MXFP4 = QuantScheme("MXFP4", 4, {"scale": Factor("bfloat16", 32)}, levels=E2M1_LEVELS)
MXFP4_EXPERTS = replace(MXFP4, name="MXFP4 experts")  # gpt-oss leaves the rest as floats
NVFP4 = QuantScheme(
    "NVFP4",
    4,
    {"scale": Factor("float8_e4m3fn", 16), "super_scale": Factor("float32", WHOLE_ROW)},
    levels=E2M1_LEVELS,
)


@dataclass(frozen=True)
class Quantization:
    """Holds what a checkpoint's tensors do not show of how they were quantised."""

    method: str = ""  # empty if it was not
    fp8: Fp8Config | None = None
    group_sizes: frozenset[int] = frozenset()
    stores_zeros_less_one: bool = False  # GPTQ's first format does
    # A scheme of about the right size, to plan memory with before the tensors are downloaded.
    typical_scheme: QuantScheme | None = field(default=None, compare=False)

    @classmethod
    def from_config(cls, config: Config) -> "Quantization":
        """Parse a model's quantization_config. Raises LoadError if it is not supported."""
        if not config.has("quantization_config"):
            return cls()
        settings = config.section("quantization_config")
        is_modelopt = settings.has("quant_algo") or settings.has("quantization")
        method = settings.get("quant_method", str, "modelopt" if is_modelopt else None).lower()
        if method not in METHODS:
            raise config.error(
                f"this checkpoint is quantised with {method}, "
                f"and Treadle reads {', '.join(METHODS)}"
            )
        return METHODS[method](settings)


def _integer_scheme(name: str, bits: int, group_size: int) -> QuantScheme:
    return QuantScheme(name, bits, {"scale": Factor("float16", group_size)}, 1 << bits - 1)


def _fp8_blocks(settings: Config, schemes: list[Config], key: str) -> Fp8Config:
    """Return the layout of FP8 scales, given the schemes that may name a block size under `key`."""
    sizes = {scheme.get(key, tuple[int, int]) for scheme in schemes if scheme.has(key)}
    if len(sizes) > 1 or any(min(size) < 1 or size[1] % SCALE_GROUP for size in sizes):
        raise settings.error(f"FP8 blocks must all be one size, a multiple of {SCALE_GROUP} wide")
    return Fp8Config(sizes.pop() if sizes else None)


def _read_fp8(settings: Config) -> Quantization:
    if (name := settings.get("fmt", str, "e4m3")) != "e4m3":
        raise settings.error(f"this checkpoint is quantised to {name}, and Treadle's FP8 is E4M3")
    return Quantization("fp8", _fp8_blocks(settings, [settings], "weight_block_size"))


def _read_grouped(settings: Config, method: str, bit_choices: tuple[int, ...]) -> Quantization:
    """Read what AWQ and GPTQ share. GPTQModel's `dynamic` gives some layers other group sizes."""
    if (bits := settings.get("bits", int, 4)) not in bit_choices:
        choices = ", ".join(map(str, bit_choices))
        raise settings.error(f"{method} with {bits} bits is not supported. Treadle reads {choices}")
    dynamic = settings.section("dynamic")
    size = settings.get("group_size", int, 128)
    sizes = {size, *(dynamic.section(key).get("group_size", int, size) for key in dynamic.keys)}
    scheme = _integer_scheme(method.upper(), bits, size if size > 0 else WHOLE_ROW)
    return Quantization(method, None, frozenset(size for size in sizes if size > 0), False, scheme)


def _read_awq(settings: Config) -> Quantization:
    version = settings.get("version", str, settings.get("format", str, "gemm"))
    if version.lower() != "gemm" or not settings.get_bool("zero_point", True):
        raise settings.error(f"AWQ must be version gemm, with zero points, and this is {version}")
    return _read_grouped(settings, "awq", (4,))


def _read_gptq(settings: Config) -> Quantization:
    name = settings.get("checkpoint_format", str, settings.get("format", str, "gptq"))
    if name not in ("gptq", "gptq_v2") or settings.get_bool("is_marlin_format"):
        raise settings.error("GPTQ's checkpoint_format must be gptq or gptq_v2, and not marlin's")
    if settings.has("rotation") or settings.has("adapter"):
        raise settings.error("GPTQ with a rotation or an adapter is not supported")
    return replace(
        _read_grouped(settings, "gptq", INTEGER_BITS), stores_zeros_less_one=name == "gptq"
    )


def _read_compressed_tensors(settings: Config) -> Quantization:
    if settings.get("transform_config", dict, {}):
        raise settings.error("transform_config asks for transforms that Treadle lacks")
    groups = settings.section("config_groups")
    fp8_schemes, sizes, typical = [], set(), None
    for scheme in (groups.section(name).section("weights") for name in groups.keys):
        kind = scheme.get("type", str, "int"), scheme.get("num_bits", int, 8)
        strategy, size = scheme.get("strategy", str, "channel"), scheme.get("group_size", int, 0)
        if kind == ("float", 8) and strategy in ("tensor", "channel", "block"):
            fp8_schemes.append(scheme)
        elif kind == ("float", 4) and size in (16, 32):
            typical = NVFP4 if size == 16 else MXFP4
        elif (
            kind[0] == "int"
            and kind[1] in INTEGER_BITS
            and strategy in ("tensor", "channel", "group")
        ):
            sizes |= {size} if size > 0 else set()
            typical = _integer_scheme(f"W{kind[1]}", kind[1], size if size > 0 else WHOLE_ROW)
        else:
            raise settings.error(
                f"this checkpoint is quantised to {kind[0]}{kind[1]} by {strategy}. From "
                "compressed-tensors, Treadle reads FP8, FP4, and integers of 2, 4 or 8 bits"
            )
    fp8 = _fp8_blocks(settings, fp8_schemes, "block_structure") if fp8_schemes else None
    return Quantization("compressed-tensors", fp8, frozenset(sizes), False, typical)


def _read_modelopt(settings: Config) -> Quantization:
    algorithm = settings.flattened("quantization").get("quant_algo", str)
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Quantization("modelopt", Fp8Config(None))
    if algorithm in ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"):
        return Quantization("modelopt", typical_scheme=NVFP4)
    raise settings.error(
        f"ModelOpt's {algorithm} is not supported. Treadle reads its FP8 and NVFP4"
    )


METHODS: dict[str, Callable[[Config], Quantization]] = {
    "awq": _read_awq,
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "gptq": _read_gptq,
    "modelopt": _read_modelopt,
    "mxfp4": lambda _: Quantization("mxfp4", typical_scheme=MXFP4_EXPERTS),
}
