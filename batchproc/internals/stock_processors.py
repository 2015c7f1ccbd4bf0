"""Runs the SDK's batch processors on one of ours, from beneath, so that subclasses and `isinstance` work.

A stock processor that we stand in for has no queue or thread. Code that reads its exporter or its settings
gets an answer from us. Code that touches any other private field gets the real thing: the stock `__init__`
runs at that moment, and the processor stays on stock code.
"""

import dis
import gc
import inspect
import sys
import threading
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

from batchproc._native import class_version
from batchproc.internals.exporters import Unfamiliar, require

_KEY = "_batchproc"
_SDK = "opentelemetry.sdk."
_CORE = "_batch_processor"  # the object that holds the queue and the thread, since SDK 1.34
_OPTIONS = ("max_queue_size", "schedule_delay_millis", "max_export_batch_size", "export_timeout_millis")
_MAY_BE_OVERRIDDEN = ("__init__", "on_start", "_on_ending", "on_end", "on_emit", "force_flush", "shutdown")


class Callbacks(NamedTuple):
    build: Callable[[Any, dict[str, Any]], Any]
    """Makes our processor from the exporter and the options. It may raise."""
    left_stock: Callable[[object, str], None]
    """Told of a processor that runs on stock code, and why."""
    flush_within: Callable[..., bool]
    """Flushes what its exporter has passed on to us."""


def instances_of(cls: type) -> list[object]:
    """It asks the collector, since the SDK keeps no list. An instance refers to its class."""
    classes = [cls]
    for one in classes:  # it grows as subclasses are met
        classes += type.__subclasses__(one)
    return [one for one in gc.get_referrers(*classes) if type(one) in classes]


def hook(cls: Any, entry: str, callbacks: Callbacks) -> None:
    """Stand in for the instances that are built from now on. *entry* is `on_end` or `on_emit`."""
    construct = cls.__init__
    core = vars(sys.modules[cls.__module__]).get("BatchProcessor")
    patched = _first_patched(cls, ("__init__", entry, "force_flush", "shutdown"))

    @wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            require(hasattr(cls, entry), f"this SDK's has no `{entry}`; logs need SDK 1.39")
            arguments = inspect.signature(construct).bind(self, *args, **kwargs)
            name = patched or (core and _first_patched(core, vars(core))) or _first_overridden(self, cls)
            require(not name, f"its `{name}` is patched or overridden")
            vars(self)[_KEY] = _StandIn(cls, core, construct, arguments, callbacks)
            return
        except Exception as error:
            cause = str(error) if isinstance(error, Unfamiliar | ImportError) else f"of {error!r}"
        construct(self, *args, **kwargs)  # it raises if the arguments are at fault
        callbacks.left_stock(self, cause)

    if hasattr(cls, entry):
        setattr(cls, entry, _Entry(entry, getattr(cls, entry)))
        if entry == "on_end" and not _first_patched(cls, ("on_start",)):
            cls.on_start = _Entry("on_start", cls.on_start)
        cls.force_flush = _hook_flush(cls.force_flush, callbacks)
        cls.shutdown = _hook_shutdown(cls.shutdown)
        for name in _assigned_by(construct) - vars(cls).keys():
            setattr(cls, name, _Field(name))
    cls.__init__ = __init__  # last, since another thread may be constructing one


def stand_in_of(processor: object) -> Any:
    """The link between a stock processor and ours, or None."""
    found = getattr(processor, "__dict__", {}).get(_KEY)
    return found if type(found) is _StandIn and found.stock is processor else None


def is_entry(member: object) -> bool:
    """Whether a class's `on_start` or `on_end` is the one that `hook` gave it."""
    return type(member) is _Entry


def _first_patched(cls: type, names: Any) -> str | None:
    """A wrapper can copy a function's name, but not its globals."""
    for name in names:
        member = vars(cls).get(name)
        stock = type(member) is FunctionType and member.__globals__.get("__name__", "").startswith(_SDK)
        if callable(member) and not stock:
            return str(name)
    return None


def _first_overridden(processor: object, cls: type) -> str | None:
    """A method that only the stock thread would call, such as `_export_batch` before SDK 1.34."""
    classes = type(processor).__mro__
    names = (name for subclass in classes[: classes.index(cls)] for name in vars(subclass))
    stock = {name for name, member in vars(cls).items() if type(member) is FunctionType}
    return next((name for name in names if name in stock and name not in _MAY_BE_OVERRIDDEN), None)


def _assigned_by(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    steps = dis.get_instructions(code) if code else ()
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


class _Inert:
    """The exporter of a stock processor that is built only to be looked at, after its shutdown."""

    def shutdown(self) -> None:
        pass


class _StandIn:
    """One stock processor's link to ours. A lock makes other threads wait for a revert to finish."""

    def __init__(
        self, cls: Any, core: Any, construct: Any, call: inspect.BoundArguments, told: Callbacks
    ) -> None:
        (_, self.stock), (self._exporter_name, exporter), *rest = call.arguments.items()
        options = dict(rest)
        unknown = min(options.keys() - {*_OPTIONS, "meter_provider"}, default=None)
        require(not unknown, f"it has an argument, `{unknown}`, that batchproc does not know")
        require(callable(getattr(exporter, "export", None)), "its exporter has no `export`")
        self.fields: dict[str, Any] = {"span_exporter": exporter, "_exporter": exporter, "_shutdown": False}
        for name in _OPTIONS:
            value = options.get(name)
            value = getattr(cls, f"_default_{name}", lambda: None)() if value is None else value
            self.fields[name] = self.fields[f"_{name}"] = value
        self.fields["_schedule_delay"] = (self.fields["schedule_delay_millis"] or 0) / 1000
        self.fields[_CORE] = core and _Core(self, core)
        self.core, self.core_version = core or _Inert, class_version(core or _Inert, "emit")
        self.active, self.reverting = True, False
        self._cls, self._construct, self._call, self._left_stock = cls, construct, call, told.left_stock
        self.ours = told.build(exporter, options)

    def answers(self, name: str) -> bool:
        """Whether we can stand in for a field. If not, the processor is on stock code from now on."""
        if name not in self.fields:
            self.revert(f"other code uses its private `{name}`")
        return self.active and name in self.fields

    def assign(self, name: str, value: Any) -> bool:
        """As `answers`, for a write."""
        if self.active and name == "_schedule_delay":
            self.fields[name] = self.ours._delay = value
        elif self.fields.get(name, self) is not value:
            self.revert(f"other code sets its private `{name}`")
        return self.active

    def check_core(self) -> None:
        """The class of `_batch_processor` has changed, and a patch of it may withhold records."""
        version = class_version(self.core, "emit")
        if self.core is not _Inert and (name := _first_patched(self.core, vars(self.core))):
            self.revert(f"its `{name}` is patched")
        self.core_version = version

    def revert(self, cause: str) -> None:
        # The lock is made late, so that it is a green one if gevent has been patched in since.
        with vars(self).setdefault("_lock", threading.RLock()):
            if not self.active or self.reverting:
                return
            self.reverting, stopped = True, self.fields["_shutdown"]
            try:
                if refusal := _Inert() if stopped else self.ours._handle.refusal:
                    self._call.arguments[self._exporter_name] = refusal
                self._construct(*self._call.args, **self._call.kwargs)
                self.ours._give_exporter_back()
                self.active = False
            finally:
                self.reverting = False
        if stopped:
            self._cls.shutdown(self.stock)
        else:
            self._left_stock(self.stock, cause)


class _Entry:
    """`on_start`, `on_end` or `on_emit`. It gives our C method itself, so a record passes no Python."""

    def __init__(self, name: str, original: Any) -> None:
        self._name, self._original = name, original

        @wraps(original)
        def unbound(processor: object, *args: Any, **kwargs: Any) -> Any:
            return self.__get__(processor)(*args, **kwargs)

        self._unbound = unbound

    def __get__(self, processor: Any, owner: type | None = None) -> Any:
        if processor is None:
            return self._unbound
        if stand_in := processor.__dict__.get(_KEY):
            if stand_in.active and class_version(stand_in.core, "emit") != stand_in.core_version:
                stand_in.check_core()
            if stand_in.active:
                return getattr(stand_in.ours, self._name)
        return self._original.__get__(processor, owner)

    # `mock.create_autospec` and the like read the class's dictionary, and expect a function there.

    __class__ = property(lambda _: FunctionType)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unbound, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._unbound(*args, **kwargs)


def _hook_flush(original: Callable[..., Any], callbacks: Callbacks) -> Callable[..., Any]:
    @wraps(original)
    def force_flush(self: Any, *args: Any, **kwargs: Any) -> Any:
        stand_in = vars(self).get(_KEY)
        ours = not stand_in or stand_in.ours.force_flush(*args, **kwargs)  # it may hold records still
        if stand_in and stand_in.active:
            return ours
        result = original(self, *args, **kwargs)
        return callbacks.flush_within(self, *args, **kwargs) and ours and result

    return force_flush


def _hook_shutdown(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def shutdown(self: Any, *args: Any, **kwargs: Any) -> Any:
        if stand_in := vars(self).get(_KEY):
            stand_in.fields["_shutdown"] = True
            stand_in.ours.shutdown(*args, **kwargs)
        return None if stand_in and stand_in.active else original(self, *args, **kwargs)

    return shutdown


class _Field:
    """An attribute that the stock `__init__` would have set."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, processor: object, owner: type | None = None) -> Any:
        state = {} if processor is None else vars(processor)
        if self._name not in state and (stand_in := state.get(_KEY)):
            if stand_in.answers(self._name):
                return stand_in.fields[self._name]
            state = vars(stand_in.stock)  # the processor may be a copy
        try:
            return state[self._name]
        except KeyError:
            raise AttributeError(self._name) from None

    def __set__(self, processor: object, value: Any) -> None:
        stand_in = vars(processor).get(_KEY)
        if not stand_in or stand_in.reverting or not stand_in.assign(self._name, value):
            vars(processor)[self._name] = value

    def __delete__(self, processor: object) -> None:
        self.__get__(processor)
        vars(processor).pop(self._name, None)


class _Core:
    """Stands in for a processor's `_batch_processor`, and leads to the real one after a revert."""

    def __init__(self, stand_in: _StandIn, cls: Any) -> None:
        vars(self).update(_stand_in=stand_in, _cls=cls)

    def __getattr__(self, name: str) -> Any:
        if not (hasattr(self._cls, name) or name in _assigned_by(self._cls.__init__)):
            raise AttributeError(name)
        if self._stand_in.answers(name):
            return self._stand_in.fields[name]
        return getattr(vars(self._stand_in.stock)[_CORE], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not self._stand_in.assign(name, value):
            setattr(vars(self._stand_in.stock)[_CORE], name, value)
