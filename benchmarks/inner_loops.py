"""Estimates how near the peak each format's register tile runs, on CPUs that are not at hand.

It compiles the loop over four blocks of weights, fully unrolled and without prefetches, and has
llvm-mca count its cycles. The peak is the same model's count for the bare multiply-adds. All data
are assumed to be in the L1 cache. It needs g++, aarch64-linux-gnu-g++, and llvm-mca 18 or later.
"""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

CSRC = Path(__file__).parents[1] / "csrc"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
VNNI = f"{AVX512} -mavx512vnni -DTREADLE_VNNI"
DOTPROD = "-march=armv8.2-a+dotprod -DTREADLE_DOTPROD"


class Target(NamedTuple):
    """Holds an instruction set's header and compiler flags, and llvm-mca's name for a CPU."""

    header: str
    flags: str
    cpu: str


TARGETS = {
    "avx2, Zen 3": Target("avx2", AVX2, "znver3"),
    "avx_vnni, Alder Lake": Target("avx2", f"{AVX2} -mavxvnni -DTREADLE_VNNI", "alderlake"),
    "avx512, Skylake": Target("avx512", AVX512, "skylake-avx512"),
    "avx512_vnni, Ice Lake": Target("avx512", VNNI, "icelake-server"),
    "avx512_vnni, Zen 4": Target("avx512", VNNI, "znver4"),
    "neon_dotprod, Neoverse N1": Target("neon", DOTPROD, "neoverse-n1"),
}
# For each format: its type, that of its sums, its dot product, and the inputs in a lane.
FORMATS = {
    "int16": ("Int16Format<Int16Codec>", "VecI32", "dot_i16", 2),
    "int8": ("IntegerFormat<Int8Codec>", "DotAcc", "dot_i8", 4),
    "int4": ("SubByteFormat<Int4Codec>::ExpandedFormat", "DotAcc", "dot_i8", 4),
}
SOURCE = """
#define noinline always_inline
#include "kernels/matmul.h"
using namespace treadle::TREADLE_ISA;
using F = {format};
constexpr int kRows = F::kMaxRows, kBlocks = 4;
extern "C" __attribute__((flatten)) void tile(StripAcc* acc, const F::ActivationBlock* x,
                                              F::WeightBlock* weights) {{
  multiply_tile<F, kRows>(acc, x, {{weights}}, kBlocks, {{}});
}}
extern "C" __attribute__((flatten)) void peak(VecU32 x) {{
  {sum} sums[kTileRows][kTilePanels] = {{}};
  TREADLE_UNROLL for (int i = 0; i < kBlocks * 64 / {inputs} * kRows * kTilePanels; ++i) {{
    {sum}& sum = sums[i / kTilePanels % kTileRows][i % kTilePanels];
    x = keep_in_register(x);
    sum = keep_in_register({dot}(sum, x, x));
  }}
}}
"""


def run(command: str, input: str) -> str:
    """Return the output of a command that reads `input`."""
    return subprocess.check_output(command.split(), input=input, text=True)


def count_cycles(assembly: str, function: str, target: Target) -> float:
    """Return the cycles that a function without branches takes, when it is repeated."""
    body = assembly.split(f"\n{function}:\n")[1].split("\tret")[0]
    instructions = re.findall(r"^\s*(?!vzeroupper)[a-z{].*\n", body, re.MULTILINE)
    assert not re.search(r"^\s*(j[a-z]+|b\.?ne|call|bl)\s", body, re.MULTILINE), "it has a branch"
    triple = "aarch64" if target.header == "neon" else "x86_64"
    report = run(f"llvm-mca -mtriple={triple} -mcpu={target.cpu}", "".join(instructions))
    return float(re.findall(r"Total Cycles: +(\d+)", report)[0]) / 100


def main() -> None:
    """Print each tile's cycles, and the peak's cycles as a share of those."""
    print(f"{'':28}" + "".join(f"{name:>12}" for name in FORMATS))
    with tempfile.TemporaryDirectory() as folder:
        for path in Path(shutil.copytree(CSRC, f"{folder}/csrc")).rglob("*.h"):
            path.write_text(re.sub(r"GCC unroll \d+", "GCC unroll 4096", path.read_text()))
        for name, target in TARGETS.items():
            compiler = "aarch64-linux-gnu-g++" if target.header == "neon" else "g++"
            command = (
                f"{compiler} -std=c++20 -O3 -ffp-contract=off -S -o - -x c++ - -I{folder}/csrc "
                "-w --param max-completely-peeled-insns=100000 "
                f'{target.flags} -DTREADLE_ISA=isa -DTREADLE_SIMD_HEADER="simd/{target.header}.h"'
            )
            cells = []
            for format, sum_type, dot, inputs in FORMATS.values():
                source = SOURCE.format(format=format, sum=sum_type, dot=dot, inputs=inputs)
                assembly = run(command, source)
                tile, peak = (count_cycles(assembly, part, target) for part in ("tile", "peak"))
                cells.append(f"{tile:7.0f} {peak / tile:4.0%}")
            print(f"{name:28}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
