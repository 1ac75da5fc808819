"""Defines `treadle doctor`, which reports the machine's cores, memory and speed limits."""

from treadle.backends.cpu import _kernels, machine
from treadle.backends.cpu.backend import CpuBackend
from treadle.engine.loading.memory import format_bytes

BITS_PER_WEIGHT = {"bfloat16": 16, "int8": 8.25, "int4": 4.75}  # including the scales


def doctor() -> None:
    """Measure this machine, and show the settings that Treadle would choose on it."""
    backend = CpuBackend(arithmetic="auto")
    cores = machine.usable_cores()
    limits = backend.measure_roofline()
    num_cpus = sum(len(core.cpus) for core in cores)
    num_nodes = len({core.node for core in cores})
    nodes = f"{num_nodes} NUMA nodes" if num_nodes > 1 else f"{num_nodes} NUMA node"
    decode_limits = ", ".join(
        f"{limits.bytes * 8e-9 / bits:.0f} in {dtype}" for dtype, bits in BITS_PER_WEIGHT.items()
    )
    peaks = [
        ("Vector float32", limits.float32_operations, "GFLOP/s"),
        ("Vector int16", limits.int16_operations, "GOP/s"),
        ("Vector int8", limits.int8_operations, "GOP/s"),
        ("AMX bfloat16", limits.bfloat16_operations, "GFLOP/s"),
    ]
    facts = {
        "Processor": machine.processor_name(),
        "Cores": f"{len(cores)} physical, {num_cpus} logical, on {nodes}",
        "Instruction sets": ", ".join(_kernels.instruction_sets()),
        "Memory available": format_bytes(backend.free_memory()),
        "Huge pages": "on" if machine.has_huge_pages() else "off, which slows decoding on Linux",
        "Treadle would use": backend.describe(),
        "Memory bandwidth": f"{limits.bytes / 1e9:.1f} GB/s",
        **{f"{name} peak": f"{rate / 1e9:,.0f} {unit}" for name, rate, unit in peaks if rate},
        "Limit for one client": f"tokens/s with a billion active weights: {decode_limits}",
    }
    for name, value in facts.items():
        print(f"{name:22}{value}")
