import shutil

import pytest
from huggingface_hub.utils import enable_progress_bars

from tests.support import SMOLLM2
from tokenwire.core import InputError
from tokenwire.models import _files


@pytest.fixture(autouse=True)
def bars_on():
    enable_progress_bars()  # loading a model, as an earlier test may have, switches them off


def test_cached_model_is_fetched_without_a_progress_bar(smollm2, capsys, monkeypatch):
    monkeypatch.setattr(_files, "_QUIET_SECONDS", 3600)
    assert _files.fetch(SMOLLM2, weights=True) == smollm2
    assert "Fetching" not in capsys.readouterr().err


@pytest.mark.parametrize(("quiet_seconds", "shown"), [(3600, False), (1e-9, True)])
def test_download_shows_its_progress_once_it_takes_a_while(capsys, monkeypatch, quiet_seconds, shown):
    monkeypatch.setattr(_files, "_QUIET_SECONDS", quiet_seconds)
    with _files._LateBar(total=2, mininterval=0) as bar:
        bar.update()
        bar.set_description("Downloading")
    assert ("1/2" in capsys.readouterr().err) == shown


def test_adapters_folder_is_no_model_even_beside_whole_weights(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "adapter")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds a LoRA adapter"):
        _files.fetch(str(folder), weights=True)
