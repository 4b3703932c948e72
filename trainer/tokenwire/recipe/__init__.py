"""A recipe: all that a run needs to know, checked before anything loads."""

from tokenwire.recipe._reader import load_recipe
from tokenwire.recipe._recipe import Recipe
from tokenwire.recipe._schema import recipe_schema

__all__ = ["Recipe", "load_recipe", "recipe_schema"]
