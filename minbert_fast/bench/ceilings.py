"""How fast the hardware could do a case's work. Probes take turns with the contenders."""

from functools import partial

import torch

from minbert_fast.bench.case import Case, Setup, Work
from minbert_fast.bench.timing import Timer

_LARGEST_TRAFFIC = 1 << 30  # Far past any cache.


class Ceiling:
    def __init__(self, case: Case, setup: Setup) -> None:
        self._needs = {"arithmetic": case.flops, "bandwidth": case.traffic}
        probes = {
            "arithmetic": [_arithmetic(setup, case.is_int8)] if case.flops else [],
            "bandwidth": _bandwidth(case.traffic, setup) if case.traffic else [],
        }
        self._probes = {
            bound: [
                (amount, Timer(partial(_built, work), setup, case.is_replayed))
                for amount, work in each
            ]
            for bound, each in probes.items()
            if each
        }

    def turn(self) -> dict[str, float]:
        """The seconds that the work would take, were each bound the only one."""
        return {
            bound: min(self._needs[bound] / amount * timer.turn() for amount, timer in probes)
            for bound, probes in self._probes.items()
        }


def _built(work: Work) -> Work:
    return work


def _arithmetic(setup: Setup, is_int8: bool) -> tuple[float, Work]:
    side = 64 if setup.size == "tiny" else 2048 if setup.device.type == "cpu" else 8192
    if unit := setup.own_unit(is_int8):
        # The bare instruction, on registers: no matrix product comes as close to the peak.
        spin = unit.library().minbert_spin_dot_products
        work = partial(spin, side * torch.get_num_threads())
        return work(), work
    a, b, out = torch.randn(3, side, side, device=setup.device).to(setup.dtype)
    return 2 * side**3, partial(torch.mm, a, b, out=out)


def _bandwidth(traffic: float, setup: Setup) -> list[tuple[float, Work]]:
    """As much traffic as the case has, so the same caches serve it. The fastest pattern counts."""
    quarters = torch.zeros(4, int(min(traffic, _LARGEST_TRAFFIC)) // 16 + 1, device=setup.device)
    a, b, c, _ = quarters
    copy, update = partial(quarters[:2].copy_, quarters[2:]), partial(a.addcmul_, b, c)
    return [(quarters.nbytes, work) for work in (copy, update, quarters[:2].neg_)]
