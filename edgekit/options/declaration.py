"""How an option is declared, and how a job's flat keywords become its typed groups.

An option is a dataclass field of the type `Annotated[python_type, Option(...)]`. A field whose type is itself a
dataclass is a group, whose options the caller gives as if they were the job's own.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from typing import Any, TypeVar, get_args

Options = TypeVar("Options")
Returned = TypeVar("Returned")


@dataclass(frozen=True)
class Option:
    help: str
    cli_type: Any = None
    """What the command line parses, where Python takes more than that."""
    metavar: str | None = None
    extra_flags: tuple[str, ...] = ()
    shown_default: str | None = None
    """For an option whose default of None means that something else decides."""
    is_argument: bool = False
    """The command line takes it by position."""
    python_only: bool = False


class DefaultText(str):
    """A default that a job can tell from the same text given by the user, as other options may change it."""


@dataclass(frozen=True)
class DeclaredOption:
    parameter: inspect.Parameter
    """As the Python function has it."""
    option: Option
    group: str | None
    """The heading that it is listed under."""


def declared_options(options_class: Any, group: str | None = None) -> Iterator[DeclaredOption]:
    """Yield the options of a job or a group, with those of each nested group in its place."""
    for field in fields(options_class):
        if is_dataclass(field.type):
            yield from declared_options(field.type, group=field.type.title)  # type: ignore[union-attr]
            continue
        python_type, option = get_args(field.type)
        is_positional = group is None and not field.kw_only
        parameter = inspect.Parameter(
            field.name,
            inspect.Parameter.POSITIONAL_OR_KEYWORD if is_positional else inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if field.default is MISSING else field.default,
            annotation=python_type,
        )
        yield DeclaredOption(parameter, option, group)


def takes_options(
    options_class: type[Options],
) -> Callable[[Callable[[Options], Returned]], Callable[..., Returned]]:
    """Turn a function of one options object into a function of the flat keywords that users call."""
    parameters = [declared.parameter for declared in declared_options(options_class)]

    def decorate(job: Callable[[Options], Returned]) -> Callable[..., Returned]:
        signature = inspect.signature(job).replace(parameters=parameters)

        @functools.wraps(job)
        def call(*args: Any, **kwargs: Any) -> Returned:
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{job.__name__}() {error}") from None
            return job(_grouped(options_class, arguments))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


def _grouped(options_class: Any, arguments: Mapping[str, Any]) -> Any:
    values = {}
    for field in fields(options_class):
        if is_dataclass(field.type):
            values[field.name] = _grouped(field.type, arguments)
        elif field.name in arguments:
            values[field.name] = arguments[field.name]
    return options_class(**values)
