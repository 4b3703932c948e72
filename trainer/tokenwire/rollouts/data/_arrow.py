"""Parquet files and hub datasets, which both arrive as Arrow tables."""

from typing import Any

from tokenwire.core import InputError
from tokenwire.core._extras import require_extra
from tokenwire.rollouts.data._table import Row, Table, check_unique, checked, spellings


def read_parquet(raw: bytes, name: str, prompt_column: str) -> Table:
    require_extra("train", f"Reading {name}")
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw)).read()
        records = table.to_pylist(maps_as_pydicts="strict")
    except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {_one_line(error)}") from None
    return _table(name, table.column_names, records, prompt_column)


def read_hub(name: str, subset: str | None, split: str, prompt_column: str) -> Table:
    """`name` is a dataset on the Hugging Face hub, or a folder that is laid out like one."""
    label = f"{name} ({split})" if subset is None else f"{name} ({subset}, {split})"
    require_extra("hub", f"Reading the dataset {name}")
    import datasets

    try:
        dataset = datasets.load_dataset(name, subset, split=split)
    except (FileNotFoundError, ConnectionError) as error:
        raise InputError(
            f"{name} is not a dataset's folder, and could not be downloaded from the hub. Check the name and the "
            f"network, and set HF_TOKEN if it is gated or private. The cause: {_one_line(error)}"
        ) from None
    except Exception as error:  # it lets through the errors of its HTTP library and of each format's parser
        cause = _one_line(error.__cause__ or error).replace("BuilderConfig", "Subset").replace("Config name", "Subset")
        raise InputError(f"{label} cannot be loaded: {cause}") from None
    return checked(_table(label, dataset.column_names, dataset.to_list(), prompt_column), prompt_column)


def _table(name: str, columns: list[str], records: list[dict[str, Any]], prompt_column: str) -> Table:
    check_unique(columns, name)
    for column in spellings(prompt_column, columns):
        for record in records:
            record[column] = _without_nulls(record[column])
    return Table(name, columns, [Row(record, f"{name}, row {number}") for number, record in enumerate(records, 1)])


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct the fields of all the others, as nulls. In a tool call they would reach the model."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:2000]
