"""Users' datasets, from a file or the hub. Each is read as it was meant, or refused with its file, row and cause."""

from tokenwire.rollouts.data._files import SUFFIXES, read_file
from tokenwire.rollouts.data._hub import read_hub
from tokenwire.rollouts.data._lists import list_in
from tokenwire.rollouts.data._prompt import read_prompt
from tokenwire.rollouts.data._table import Row, Table, column_key

__all__ = ["SUFFIXES", "Row", "Table", "column_key", "list_in", "read_file", "read_hub", "read_prompt"]
