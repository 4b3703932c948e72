"""Writes the trained model as a folder that transformers and vLLM load."""

import shutil
from pathlib import Path

from tokenwire.models._causal import CausalModel
from tokenwire.models._files import TOKENIZER_FILES


def export(model: CausalModel, source: Path, target: Path) -> None:
    """`target` appears whole or not at all. The tokenizer's files are copied from `source`, byte for byte."""
    partial = target.with_name(f"{target.name}.partial")
    try:
        model.module.save_pretrained(partial)
        for path in partial.glob("*.safetensors"):
            shutil.copymode(partial / "config.json", path)  # safetensors ignores the umask, and hides it from others
        for name in TOKENIZER_FILES:
            if (source / name).is_file():
                shutil.copyfile(source / name, partial / name)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
