"""A run's folder."""

import json
import secrets
from collections.abc import Iterable, Mapping
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenwire.core import InputError
from tokenwire.recipe import Recipe

FORMAT = 1


class RunFolder:
    """Made only where there is nothing yet. The claim is atomic, so two runs cannot share a folder."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self.path = path
        self.run_id = secrets.token_hex(4)
        taken = InputError(f"{path} is not an empty folder, and a run never overwrites. Choose another --out.")
        try:
            path.mkdir(parents=True, exist_ok=True)
            if any(path.iterdir()):
                raise taken
            with (path / "run.json").open("x", encoding="utf-8") as file:
                print(json.dumps({"format": FORMAT, "id": self.run_id, "tokenwire": version("tokenwire")}), file=file)
        except FileExistsError:
            raise taken from None
        except OSError as error:
            raise InputError(f"The run's folder {path} cannot be made: {error.strerror}.") from None
        self.write_recipe(recipe)

    @classmethod
    def under(cls, parent: Path, name: str, recipe: Recipe) -> "RunFolder":
        """A new folder in `parent`, named by the time, with a tail for runs that start together."""
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        return cls(parent / f"{stem}-{secrets.token_hex(2)}", recipe)

    def write_recipe(self, recipe: Recipe) -> None:
        partial = self.path / "recipe.json.partial"
        partial.write_text(recipe.model_dump_json(indent=2) + "\n", encoding="utf-8")
        partial.replace(self.path / "recipe.json")

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows))
