"""Makes a job's command: its flags, its output and its exit status."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

import edgekit
from edgekit.distributed import is_main_process
from edgekit.errors import InputError
from edgekit.options import JOBS
from edgekit.options.declaration import DeclaredOption, Option, declared_options
from edgekit.progress import say

_CHECK_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130

_DISTRIBUTED_JOBS = ("train", "distill", "prune")
"""Under `accelerate launch` every process has the result of these, and the first one prints it."""

_JSON_FLAG = DeclaredOption(
    inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool),
    Option("Print the result as JSON."),
    group=None,
)


def command_for(job: str) -> Callable[..., None]:
    def command(context: typer.Context, **arguments: Any) -> None:
        as_json = arguments.pop("json")
        try:
            result = _run(job, {name: value for name, value in arguments.items() if _was_given(name, context)})
        except InputError as error:
            if as_json:
                typer.echo(json.dumps({"ok": False, "error": str(error)}))
            say(f"error: {error}")
            raise typer.Exit(_BAD_INPUT) from error
        except KeyboardInterrupt:
            say("error: interrupted")
            raise typer.Exit(_INTERRUPTED) from None
        if job in _DISTRIBUTED_JOBS and not is_main_process():
            return
        if as_json:
            typer.echo(json.dumps(json.loads(result.model_dump_json()), indent=2))  # in ASCII, with controls escaped
        else:
            edgekit.show(result)
        if not result.ok:
            raise typer.Exit(_CHECK_FAILED)

    options = [declared for declared in declared_options(JOBS[job]) if not declared.option.python_only]
    parameters = [_typer_parameter(declared) for declared in [*options, _JSON_FLAG]]
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    command.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    return command


def _was_given(name: str, context: typer.Context) -> bool:
    source = context.get_parameter_source(name)
    return source is None or source.name != "DEFAULT"


def _run(job: str, arguments: dict[str, Any]) -> Any:
    try:
        return getattr(edgekit, job)(**arguments)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise InputError(
            "this needs PyTorch, which is not installed. For an Intel Mac, install it from conda-forge"
        ) from error


def flags_of(declared: DeclaredOption) -> list[str]:
    flag = declared.parameter.name.replace("_", "-")
    if declared.parameter.default is True:
        return [f"--{flag}/--no-{flag}"]
    return [f"--{flag}", *declared.option.extra_flags]


def _typer_parameter(declared: DeclaredOption) -> inspect.Parameter:
    option = declared.option
    if option.is_argument:
        info = typer.Argument(help=option.help, metavar=option.metavar)
    else:
        info = typer.Option(
            *flags_of(declared),
            help=option.help,
            metavar=option.metavar,
            show_default=option.shown_default or True,
            rich_help_panel=declared.group,
        )
    cli_type = option.cli_type or declared.parameter.annotation
    return declared.parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[cli_type, info])
