"""What `explain` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy

from sparse_dispatch._explain import calibration, plots, text
from sparse_dispatch._explain.recorder import Recorder
from sparse_dispatch._explain.records import Kernel
from sparse_dispatch.lowering.cost.formula import QUANTITIES, Cost, total
from sparse_dispatch.lowering.cost.machine import nominal


@dataclass(frozen=True)
class Symbolic:
    """A report's totals as sympy expressions. `sizes` has the value of each symbol at its inputs."""

    flops: Any
    bytes_read: Any
    bytes_written: Any
    parameter_bytes: Any
    bytes_sent: Any
    sizes: dict[str, int]

    def at(self, **sizes: int) -> dict[str, int]:
        """The totals if these sizes were different."""
        if unknown := sizes.keys() - self.sizes.keys():
            raise ValueError(f"at: there is no size {min(unknown)}; the sizes are {', '.join(self.sizes)}")
        values = {sympy.Symbol(name): sympy.sympify(n) for name, n in (self.sizes | sizes).items()}
        return {name: int(getattr(self, name).xreplace(values)) for name in QUANTITIES}


class Report:
    """The kernels of one call, with their costs; and the choices, fallbacks and graph breaks behind them."""

    flops: int
    bytes_read: int
    bytes_written: int
    parameter_bytes: int
    bytes_sent: int

    def __init__(
        self,
        recorder: Recorder,
        kernels: list[Kernel],
        parameter_bytes: Any,
        measure: Callable[[Sequence[Kernel], int], None],
    ) -> None:
        self._kernels, self._measure, self._device = kernels, measure, recorder.device
        self._choices, self._fallbacks, self._breaks = recorder.choices, recorder.fallbacks, recorder.breaks
        self._machine, self._is_measured = nominal(recorder.device.type), False
        whole = total([Cost(), *(kernel.symbolic for kernel in kernels)])._replace(
            parameter_bytes=parameter_bytes
        )
        totals = {name: sympy.sympify(getattr(whole, name)) for name in QUANTITIES}
        used = set().union(*(expression.free_symbols for expression in totals.values()))
        sizes = {symbol.name: n for symbol, n in recorder.symbols.values.items() if symbol in used}
        self.symbolic = Symbolic(**totals, sizes=sizes)
        vars(self).update(self.symbolic.at())

    def measure(self, repeats: int = 5) -> "Report":
        """Adds the median time of each kernel, and this machine's measured roofline. Returns the report."""
        if self._device.type == "meta":
            raise ValueError("measure: meta tensors cannot be run; explain the function on real ones")
        if type(repeats) is not int or repeats < 1:
            raise ValueError(f"measure: repeats must be a positive integer, not {repeats!r}")
        self._measure(self._kernels, repeats)
        self._machine, self._is_measured = calibration.measured(self._device), True
        return self

    def plot(self, ax: Any = None) -> Any:
        """Draws the kernels under the roofline, and returns matplotlib's Axes."""
        return plots.draw_roofline(self.to_dict(), ax)

    def _describe(self, kernel: Kernel) -> dict[str, Any]:
        machine, cost, seconds = self._machine, kernel.cost, kernel.seconds
        overhead = machine.overhead_seconds(cost, kernel.calls)
        return {
            "phase": kernel.phase,
            "name": kernel.name,
            "source": kernel.source,
            "fused": list(dict.fromkeys(kernel.fused)),
            **{name: getattr(cost, name) for name in QUANTITIES},
            "symbolic": {name: str(getattr(kernel.symbolic, name)) for name in QUANTITIES},
            "bound": machine.bound(cost, kernel.calls),
            "calls": kernel.calls,
            "overhead_seconds": overhead,
            "predicted_seconds": None if cost.bytes_sent else overhead + machine.work_seconds(cost),
            "measured_seconds": seconds,
            "roofline_share": machine.roofline_seconds(cost) / seconds if seconds else None,
        }

    def to_dict(self) -> dict[str, Any]:
        """All of the report, as JSON's types."""
        machine = self._machine
        return {
            **{name: getattr(self, name) for name in QUANTITIES},
            "symbolic": {name: str(getattr(self.symbolic, name)) for name in QUANTITIES},
            "sizes": dict(self.symbolic.sizes),
            "machine": {
                "measured": self._is_measured,
                "flops": machine.flops,
                "bandwidth": machine.memory_bandwidth,
            },
            "kernels": [self._describe(kernel) for kernel in self._kernels],
            "choices": [
                {"source": source, **c._asdict(), "costs": dict(c.costs)} for source, c in self._choices
            ],
            "fallbacks": [note._asdict() for note in self._fallbacks],
            "graph_breaks": [note._asdict() for note in self._breaks],
        }

    def __repr__(self) -> str:
        return text.as_text(self.to_dict())

    def _repr_html_(self) -> str:
        return text.as_html(self.to_dict())
