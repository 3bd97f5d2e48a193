"""How long a cost takes."""

from typing import NamedTuple

from sparse_dispatch.lowering.cost.formula import Cost


class Machine(NamedTuple):
    """Rates are for each second, and times are in seconds."""

    flops: float  # of a dense product
    memory_bandwidth: float
    cache_bandwidth: float
    cache_bytes: float
    sparse_flops: float  # where each multiplication loads an operand from the cache
    gather_bandwidth: float  # of rows that are not in the cache
    lookup: float  # of one access through an index
    call: float  # of a whole operator in eager mode, with its checks
    launch: float  # of a kernel whose arguments are ready
    table: float = 5e-6  # what each of its tables adds on the host

    def _bandwidth(self, footprint: float, far: float) -> float:
        missed = max(0.0, 1 - self.cache_bytes / footprint) if footprint else 0.0
        return 1 / (missed / far + (1 - missed) / self.cache_bandwidth)

    def work_seconds(self, cost: Cost) -> float:
        streamed = cost.bytes_read + cost.bytes_written - cost.gathered
        streaming = streamed / self._bandwidth(streamed + cost.footprint, self.memory_bandwidth)
        if not cost.lookups:
            return float(max(streaming, cost.flops / self.flops))
        gathering = cost.gathered / self._bandwidth(cost.footprint, self.gather_bandwidth)
        return float(streaming + cost.lookups * self.lookup + max(gathering, cost.flops / self.sparse_flops))

    def seconds(self, *kernels: Cost) -> float:
        return sum(self.call + self.work_seconds(cost) for cost in kernels)

    def roofline_seconds(self, cost: Cost) -> float:
        return float(max(cost.flops / self.flops, self._memory_seconds(cost)))

    def overhead_seconds(self, cost: Cost, calls: int) -> float:
        return float(calls * self.launch + cost.tables * self.table)

    def bound(self, cost: Cost, calls: int) -> str:
        if cost.bytes_sent:
            return "network"
        if self.overhead_seconds(cost, calls) > max(self.roofline_seconds(cost), self.work_seconds(cost)):
            return "overhead"
        return "compute" if cost.flops / self.flops > self._memory_seconds(cost) else "memory"

    def _memory_seconds(self, cost: Cost) -> float:
        return float(cost.bytes_read + cost.bytes_written) / self.memory_bandwidth


# Choices are made on fixed rates, so that the same program computes the same bits on a busy day and with any
# number of threads. Only their ratios matter. The CPU's are those of two cores with AVX2.
CPU = Machine(36e9, 10e9, 30e9, 4e6, 12e9, 6e9, 2e-9, 100e-6, 10e-6)
# Round figures for a data-centre GPU in float32. They were not measured.
GPU = Machine(50e12, 2.5e12, 6e12, 40e6, 10e12, 1.5e12, 5e-12, 10e-6, 10e-6)


def nominal(device_type: str) -> Machine:
    return GPU if device_type == "cuda" else CPU
