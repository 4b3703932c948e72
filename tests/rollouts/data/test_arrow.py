import json
import sys

import datasets
import huggingface_hub.constants
import pyarrow
import pyarrow.parquet
import pytest

from tokenwire.core import InputError, MissingExtraError
from tokenwire.rollouts.data import read_file, read_hub, read_prompt

CARD = """---
configs:
- {config_name: easy, data_files: [{split: train, path: easy.jsonl}, {split: test, path: test.jsonl}]}
- {config_name: hard, data_files: [{split: train, path: hard.jsonl}]}
---
"""


def chat(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]


def parquet(folder, table):
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    return read_file(folder / "a.parquet", "prompt")


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "sums"
    folder.mkdir()
    (folder / "README.md").write_text(CARD)
    for name in ("easy", "test"):
        (folder / f"{name}.jsonl").write_text(json.dumps({"Prompt": name, "answer": 1}))
    (folder / "hard.jsonl").write_text("\n".join(json.dumps({"prompt": c}) for c in (chat(x=1), chat(y=2))))
    return str(folder)


def test_fields_that_parquet_adds_to_messages_are_dropped(tmp_path):
    table = parquet(tmp_path, pyarrow.table({"prompt": [chat(x=1), chat(y=2)]}))
    assert [read_prompt(row, "prompt") for row in table.rows] == [chat(x=1), chat(y=2)]
    assert [row.where for row in table.rows] == ["a.parquet, row 1", "a.parquet, row 2"]


def test_parquet_map_is_a_dict(tmp_path):
    tags = pyarrow.array([[("a", 1)]], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    assert parquet(tmp_path, pyarrow.table({"prompt": ["hi"], "tags": tags})).rows[0].values["tags"] == {"a": 1}


def test_parquet_with_a_column_twice_is_refused(tmp_path):
    with pytest.raises(InputError, match="more than one column is named 'prompt'"):
        parquet(tmp_path, pyarrow.table([["a"], ["b"]], names=["prompt", "prompt"]))


def test_subset_and_split_choose_the_rows(dataset):
    (row,) = read_hub(dataset, "easy", "test", "prompt").rows
    assert (row.values, row.where) == ({"Prompt": "test", "answer": 1}, f"{dataset} (easy, test), row 1")


def test_messages_of_a_dataset_read_as_they_were_written(dataset):
    rows = read_hub(dataset, "hard", "train", "prompt").rows
    assert [read_prompt(row, "prompt") for row in rows] == [chat(x=1), chat(y=2)]


@pytest.mark.parametrize(
    ("subset", "split", "column", "complaint"),
    [
        ("medium", "train", "prompt", "Subset 'medium'.*'easy', 'hard'"),
        (None, "train", "prompt", "Subset is missing.*'easy', 'hard'"),
        ("easy", "dev", "prompt", "dev.*'train', 'test'"),
        ("easy", "train", "question", "Its columns: 'Prompt', 'answer'. Set prompt_column"),
    ],
)
def test_unknown_subset_split_or_column_lists_those_that_exist(dataset, subset, split, column, complaint):
    with pytest.raises(InputError, match=complaint):
        read_hub(dataset, subset, split, column)


@pytest.mark.usefixtures("dataset")
def test_unknown_dataset_says_what_to_check():
    with pytest.raises(InputError, match=r"nobody/nothing is not a dataset's folder.*HF_TOKEN"):
        read_hub("nobody/nothing", None, "train", "prompt")


def test_hub_without_datasets_names_the_hub_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MissingExtraError, match=r"tokenwire\[hub\]"):
        read_hub("nobody/nothing", None, "train", "prompt")
