"""The daemon's settings as a command's flags."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any

import typer

from batchproc.cli.output import Exit, fail
from batchproc.settings import values
from batchproc.settings.daemon import DECLARED, Settings, load
from batchproc.settings.files import SettingsError
from batchproc.settings.options import flag
from batchproc.settings.unknown import warn_of_unknown_variables
from batchproc.settings.values import one_of
from batchproc.signals import Signal

Command = Callable[..., None]

_FORMS: dict[object, str] = {
    values.path: "FILE",
    values.size: "SIZE",
    values.count: "COUNT",
    values.millis: "DURATION",
    values.positive_millis: "DURATION",
    values.address: "HOST:PORT",
    values.header: "NAME=VALUE",
    values.pair: "NAME=VALUE",
    values.on_or_off: "",
}


def expand_parameter(
    name: str, parts: list[inspect.Parameter], make: Callable[[dict[str, Any]], object]
) -> Callable[[Command], Command]:
    """Replace a command's parameter *name* with the flags *parts*. *make* builds its value from theirs.

    A `SettingsError`, from *make* or from the command, becomes a message and a usage exit code.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**arguments: Any) -> None:
            given = {part.name: arguments.pop(part.name) for part in parts}
            try:
                command(**{name: make(given)}, **arguments)
            except SettingsError as error:
                fail(error, Exit.USAGE)

        own = inspect.signature(command).parameters.values()
        parameters = [*(one for one in own if one.name != name), *parts]
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {one.name: one.annotation for one in parameters}
        return call

    return decorate


def with_settings(
    *names: str, loaded: Callable[[Settings], None] = lambda _: None
) -> Callable[[Command], Command]:
    """In place of its `settings`, give a command --config and a flag for each named setting, or for all.

    *loaded* is called before anything is logged.
    """

    def make(given: dict[str, Any]) -> Settings:
        loaded(settings := load(given))
        warn_of_unknown_variables()
        return settings

    flags = ["config", *(name for name in names or DECLARED if name != "config")]
    return expand_parameter("settings", list(map(_parameter, flags)), make)


def _parameter(name: str) -> inspect.Parameter:
    setting = DECLARED[name]
    repeats = setting.many or name in ("rules", "signals")
    option = typer.Option(
        flag(name),
        help=setting.meaning + (". It may repeat." if repeats else "."),
        metavar=setting.form or _FORMS.get(setting.parse, "NAME"),
        show_default=(setting.shown(setting.default) or False) if setting.default else False,
        rich_help_panel=setting.group,
    )
    kind: Any = list[str] if repeats else bool if setting.parse is values.on_or_off else str
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def choice(*words: str) -> Callable[[str], str]:
    """A parser for an option, in any letter case."""

    def parse(given: str) -> str:
        try:
            return one_of(*words)(given)
        except ValueError as error:
            raise typer.BadParameter(f"it {error}") from None

    return parse


def signal_option(meaning: str, panel: str | None = None) -> Any:
    form = "|".join(labels := [signal.label for signal in Signal])
    return typer.Option("--signal", parser=choice(*labels), metavar=form, help=meaning, rich_help_panel=panel)


def duration_option(meaning: str, least: float = 0, most: float = math.inf) -> Any:
    def parse(given: str) -> float:
        try:
            millis = values.millis(given)
        except ValueError as error:
            raise typer.BadParameter(f"it {error}") from None
        if not least <= millis <= most:
            raise typer.BadParameter(f"it must be from {least:,} to {most:,} milliseconds")
        return millis

    return typer.Option(parser=parse, metavar="DURATION", help=meaning)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


GIVE_UP_MILLIS = 30_000
GiveUpMillis = Annotated[float, duration_option("Give up once the destination has failed for this long.")]
