"""Decides which tracers and instruments get the accelerator, and says why when one does not."""

import random
import sys
import traceback
from _thread import get_ident
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from opentelemetry.sdk.version import __version__

from batchproc._native import Snapshot
from batchproc.host import diagnostics
from batchproc.host.forks import PerProcess, on_fork
from batchproc.internals.accelerator.api import KEY, Api
from batchproc.internals.exporters import Unfamiliar
from batchproc.internals.inspection import Customised, Inspection

CALLS_PER_PLAN = 256
"""A plan costs as much as a few stock calls. Some programs void theirs at every span, or fetch a new tracer
for it, so after the first few hundred plans each has to be earned by this many stock calls."""

switch = {"on": True}  # every plan depends on it
_Make = Callable[["_Planner", Inspection, Any], object]
_seeded: PerProcess[bool] = PerProcess()


class _Planner:
    """C calls it for an object that has no plan that stands. A race between threads only repeats work."""

    def __init__(self, noun: str, inspect_classes: Callable[[Inspection], Api]) -> None:
        self._noun, self._inspect_classes = noun, inspect_classes
        self._classes: tuple[Snapshot, list[object], Api] | None = None
        self._credit = 500 * CALLS_PER_PLAN
        self._probed = self._broken = False
        self._planning: set[int] = set()

    def __call__(self, make: _Make, owner: object) -> object:
        _reseed_after_fork()
        if self._credit < CALLS_PER_PLAN:
            self._credit += 1
            return None
        if (thread := get_ident()) in self._planning:  # a probe or a finalizer has made a record of its own
            return None
        self._planning.add(thread)
        self._credit -= CALLS_PER_PLAN
        try:
            vars(owner)[KEY] = plan = self._plan(make, owner)
        except RecursionError:
            return None
        finally:
            self._planning.discard(thread)
        return plan

    def _plan(self, make: _Make, owner: object, earlier: Exception | None = None) -> object:
        """A plan, or else a snapshot of why there is none."""
        inspection, plan = Inspection(), None
        try:
            if inspection.own(switch, "on") and not self._broken:
                plan = make(self, inspection, owner)
        except Customised as error:
            _report(self._noun, error)
        except RecursionError:
            raise
        except Exception as error:
            if earlier is None:  # a signal handler or another thread may be the cause, and not the SDK
                return self._plan(make, owner, error)
            self._broken = True
            _report(self._noun, error)
            earlier = None
        if earlier and _raised_by_application(earlier):
            raise earlier
        return plan or inspection.snapshot()

    def check_classes(self, inspection: Inspection) -> Api:
        known = self._classes
        if known and known[0].holds():
            inspection.triples += known[1]
            return known[2]
        start = len(inspection.triples)
        api = self._inspect_classes(inspection)
        self._classes = Snapshot(*(triples := inspection.triples[start:])), triples, api
        return api

    def require_agreement(self, probe: Callable[[], None], *, again: bool = False) -> None:
        if again or not self._probed:
            probe()
            self._probed = True


def _raised_by_application(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("batchproc", "opentelemetry", *sys.stdlib_module_names)


def _report(noun: str, error: Exception) -> None:
    """What the application has customised is only mentioned, since it is no surprise and loses nothing."""
    cause = diagnostics.printable(str(error) if isinstance(error, Customised | Unfamiliar) else repr(error))
    if isinstance(error, Customised):
        _tell_once(f"some {noun} are not accelerated, because {cause}")
        return
    diagnostics.warn_once(
        f"{noun} are not accelerated, because opentelemetry-sdk {__version__} is unlike those that we know "
        f"({cause}). Only speed is lost. Upgrade batchproc"
    )


_tell_once = cache(diagnostics.info)


def _reseed_after_fork() -> None:
    """Python reseeds in a child, unless C forks without running its hooks. Then ids would repeat."""
    if not _seeded.get():
        random.seed()
        _seeded.set(True)


def _hook_tracers() -> None:
    from batchproc.internals.accelerator import tracer_probe, tracers

    def make(planner: _Planner, inspection: Inspection, owner: object) -> object:
        if (tracer := tracers.tracer_behind(inspection, owner)) is None:
            return None
        api, details = planner.check_classes(inspection), tracers.details_of(inspection, tracer)
        probe, unknown = partial(tracer_probe.probe, tracer, api), bool(tracers.unknown_fields(tracer))
        planner.require_agreement(probe, again=unknown)
        return tracers.plan_of(inspection, owner, api, details)

    tracers.hook(partial(_Planner("spans", tracers.inspect_classes), make))


def _hook_instruments() -> None:
    from batchproc.internals.accelerator import instrument_probe, instruments

    def make(planner: _Planner, inspection: Inspection, owner: object) -> object:
        api, details = planner.check_classes(inspection), instruments.details_of(inspection, owner)
        planner.require_agreement(partial(instrument_probe.probe, api))
        return instruments.plan_of(inspection, owner, api, details)

    instruments.hook(partial(_Planner("measurements", instruments.inspect_classes), make))


def _hook_log_attributes() -> None:
    from batchproc.internals.accelerator import bounded

    inspection = Inspection()
    if inspection.own(switch, "on"):
        bounded.hook(inspection)


def _hook(noun: str, hook: Callable[[], None]) -> None:
    try:
        hook()
    except Exception as error:  # it must not break the application's import
        _report(noun, error)


_hook_logs = cache(partial(_hook, "logs", _hook_log_attributes))
HOOKS: dict[str, Callable[[], None]] = {
    "opentelemetry.sdk.trace": partial(_hook, "spans", _hook_tracers),
    "opentelemetry.sdk.metrics": partial(_hook, "measurements", _hook_instruments),
    "opentelemetry.sdk.logs": _hook_logs,
    "opentelemetry.sdk._logs": _hook_logs,  # before SDK 1.46
}
"""What to call once each of these modules has been imported."""

_seeded.set(True)
on_fork(after_in_child=partial(_seeded.set, True))
