"""Chooses the cases, and runs them."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from minbert_fast.bench import encoders, engine, kernels, libraries, optimizers, steps, trainer
from minbert_fast.bench.case import Case, Setup
from minbert_fast.bench.duel import MissingPeer, run_duel
from minbert_fast.bench.lengths import SST
from minbert_fast.bench.results import STOPPED, Results
from minbert_fast.errors import InputError, first_line


def choose_cases(results: Results, only: str = "") -> list[Case]:
    setup, modules = results.setup, [steps, engine, optimizers, kernels, libraries]
    if absent := [name for name in trainer.MODULES if find_spec(name) is None]:
        results.missing[trainer.SUBJECT] = f"not installed: {', '.join(absent)}"
    else:
        modules.insert(2, trainer)
        if find_spec("deepspeed") is None:
            results.missing[f"{trainer.SUBJECT} under ZeRO"] = "not installed: deepspeed"
    cases = [
        case
        for module in modules
        for case in module.cases(setup)
        if setup.size == "full" or case.workload in (SST, None)
    ]
    # The families take an hour, so a quick run has them only if nothing else is asked for.
    if setup.size != "quick" or not _named(cases, only):
        cases += encoders.cases(setup)
    if chosen := _named(cases, only):
        return chosen
    subjects = "; ".join(dict.fromkeys(case.subject for case in cases))
    raise InputError(f'no case at size {setup.size} has "{only}" in its name; there are {subjects}')


def _named(cases: list[Case], part: str) -> list[Case]:
    return [case for case in cases if part.lower() in str(case).lower()]


def run(
    size: str, only: str, output: Path | None, against: Sequence[str] = (), goes_on: bool = False
) -> Results:
    """After Ctrl-C, the files hold what was measured. With `goes_on`, a later call adds more."""
    results = Results(Setup.on_this_machine(size), output, goes_on)
    duels = [(case, peer) for case in choose_cases(results, only) for peer in case.peers]
    if unknown := set(against) - (peers := dict.fromkeys(peer for _, peer in duels)).keys():
        raise InputError(f'these cases have no peer "{min(unknown)}"; there are {"; ".join(peers)}')
    measured = {(duel.case, duel.peer) for duel in results.duels}
    duels = [
        (case, peer)
        for case, peer in duels
        if (peer in against or not against) and (str(case), peer) not in measured
    ]
    results.save()
    done = 0
    try:
        with redirect_stdout(sys.stderr):
            for case, peer in duels:
                print(f"[{done + 1}/{len(duels)}] {case}; against {peer}")
                _measure(case, peer, results)
                done += 1
                results.save()
    except KeyboardInterrupt:
        pass
    finally:
        if done < len(duels):
            results.missing[f"the last {len(duels) - done} comparisons"] = STOPPED
        results.save()
        results.draw()
        print(f"Wrote {results.folder}", file=sys.stderr)
    return results


def _measure(case: Case, peer: str, results: Results) -> None:
    name = f"{case}; against {peer}"
    results.missing.pop(name, None)
    try:
        results.duels.append(run_duel(case, peer, results.setup))
    except MissingPeer as reason:
        results.missing[peer] = str(reason)
    except InputError:
        raise
    except Exception as fault:  # The other cases may still run.
        traceback.print_exc()
        results.missing[name] = f"it FAILED: {first_line(fault)}"
        results.failed_cases += 1
