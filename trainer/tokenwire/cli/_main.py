"""The commands, and how an error becomes an exit code."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from tokenwire.cli import _serve
from tokenwire.cli._signals import Interrupted, interrupt_on_signals

app = typer.Typer(
    help="LLM post-training as plain HTTP services.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(_serve.app, name="serve")

_Recipe = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A TOML file, or a built-in's name, such as quickstart.")
]
_Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as optim.lr=1e-5.")
]
_Out = Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder. Default: a new one in runs/.")]
_Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")]


@app.command()
def run(recipe: _Recipe, overrides: _Set = None, out: _Out = None, resume: _Resume = False) -> None:
    """Start the services that have no URL, train, and stop them."""
    from tokenwire.cli._run import run_recipe

    run_recipe(recipe, overrides or [], out, launch=True, resume=resume)


@app.command()
def train(recipe: _Recipe, overrides: _Set = None, out: _Out = None, resume: _Resume = False) -> None:
    """Run the trainer alone, against the recipe's URLs. Also under torchrun."""
    from tokenwire.cli._run import run_recipe

    run_recipe(recipe, overrides or [], out, launch=False, resume=resume)


@app.command()
def check(recipe: _Recipe, overrides: _Set = None) -> None:
    """Validate a recipe offline, and print it with its defaults."""
    from tokenwire.recipe import load_recipe

    print(load_recipe(recipe, overrides or []).model_dump_json(indent=2, ensure_ascii=True))


def main() -> None:
    interrupt_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a reply that the terminal cannot encode must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tokenwire")
    except Interrupted as stop:
        print(f"stopped by {signal.Signals(stop.signal).name}", file=sys.stderr)
        raise
    except Exception as error:
        from tokenwire.core import InputError, MissingExtraError, TokenwireError

        if not isinstance(error, TokenwireError | OSError):
            raise
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | MissingExtraError) else 1)
