from treadle.backends.cpu import _kernels, machine
from treadle.backends.cpu.backend import CpuBackend
from treadle.engine.loading.memory import format_bytes


def doctor() -> None:
    """Show what this machine offers, measured, and what Treadle would choose."""
    backend, cores = CpuBackend(), machine.cores()
    limits = backend.measure_limits()
    cpus, nodes = sum(len(core.cpus) for core in cores), len({core.node for core in cores})
    speeds = {"bfloat16": 16, "int8": 8.25, "int4": 4.75}  # bits a weight
    facts = {
        "Processor": machine.processor_name(),
        "Cores": f"{len(cores)} physical, {cpus} logical, on {nodes} NUMA node{'s' * (nodes > 1)}",
        "Instruction sets": ", ".join(_kernels.instruction_sets()),
        "Memory available": format_bytes(backend.free_memory()),
        "Huge pages": "on" if machine.huge_pages() else "off, which slows decoding on Linux",
        "Treadle would use": backend.describe(),
        "Memory bandwidth": f"{limits.bytes / 1e9:.1f} GB/s",
        "Vector float32 peak": f"{limits.float_operations / 1e9:,.0f} GFLOP/s",
        "Vector int8 peak": f"{limits.integer_operations / 1e9:,.0f} GOP/s",
        "Limit for one client": "tokens/s with a billion active weights: "
        + ", ".join(f"{limits.bytes * 8e-9 / bits:.0f} in {name}" for name, bits in speeds.items()),
    }
    for name, value in facts.items():
        print(f"{name:22}{value}")
