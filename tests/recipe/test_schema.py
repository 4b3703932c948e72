import tomllib

import jsonschema_rs
import pytest

from tokenwire.core import InputError
from tokenwire.recipe import load_recipe, recipe_schema
from tokenwire.recipe._reader import BUILTINS


@pytest.fixture(scope="module")
def schema():
    return jsonschema_rs.validator_for(recipe_schema())


def recipe_with(line):
    return {"model": "m", "env": [{"type": "reverse"}]} | tomllib.loads(line)


@pytest.mark.parametrize("name", BUILTINS)
def test_built_in_fits_as_written_and_as_a_run_stores_it(schema, name):
    schema.validate(tomllib.loads(BUILTINS[name].read_text()))
    schema.validate(load_recipe(name).model_dump(mode="json"))


@pytest.mark.parametrize(
    "line",
    [
        "algo.divide_by_std = true",
        "loss.eps = 0.1",
        "renderer = {name = 'qwen3', enable_thinking = false}",
        "renderer = {name = 'qwen3', allow_template_mismatch = true}",
        "renderer = {name = 'custom', import_path = 'mine:Renderer', anything = 1}",
        "trainer.activation_checkpointing = true",
        "env = [{type = 'reverse', algo = {length_penalty = {}}, sampling = {top_k = 5}}]",
        "env = [{type = 'dataset', path = 'a.csv', reward = 'mine.py:f'}]",
        "env = [{type = 'dataset', path = 'a.csv', reward = ['exact', {function = 'a:f', weight = 2}]}]",
    ],
)
def test_schema_takes_what_the_reader_takes(schema, line):
    load_recipe(recipe_with(line))
    schema.validate(recipe_with(line))


def test_schema_takes_any_keys_for_a_class_of_the_users(schema):
    schema.validate(recipe_with("env = [{type = 'guess:GuessConfig', tries = 3}]"))


@pytest.mark.parametrize(
    "line",
    [
        "stpes = 1",
        "steps = 0",
        "optim.lr = '1e-5'",
        "algo.type = 'gpro'",
        "algo.decay = 0.5",
        "algo.type = 'opd'",
        "loss.mask_low = 0.1",
        "renderer.enable_thinking = false",
        "renderer = {name = 'chatml', enable_thinking = false}",
        "env = []",
        "env = [{}]",
        "env = [{type = 'dataset'}]",
        "env = [{type = 'dataset', path = 'a.csv', reward = 'exakt'}]",
        "env = [{type = 'reverse', algo = {type = 'sft', teacher = {name = 'm', engine = 'tgi'}}}]",
    ],
)
def test_schema_refuses_what_the_reader_refuses(schema, line):
    with pytest.raises(InputError):
        load_recipe(recipe_with(line))
    assert not schema.is_valid(recipe_with(line))
