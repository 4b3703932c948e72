import json
import shutil

import pytest

from tests.support import serving
from tokenwire.clients import InferenceClient
from tokenwire.core import InputError
from tokenwire.services import embedded


@pytest.mark.parametrize(
    ("swapped", "message"),
    [(("a", "b"), r"id \d+ is 'a', and to it 'b'"), (("\u00a1", "\u00a2"), "parts of characters")],
    ids=["letters", "bytes"],
)
async def test_teacher_with_as_many_ids_but_two_swapped_is_refused(tiny, tmp_path, render_url, swapped, message):
    path = shutil.copytree(tiny, tmp_path / "teacher") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    ids, (one, other) = tokenizer["model"]["vocab"], swapped
    ids[one], ids[other] = ids[other], ids[one]
    path.write_text(json.dumps(tokenizer))
    with serving(embedded.create_app(str(path.parent), frozen=True)) as url:
        async with InferenceClient(render_url, url) as teacher:
            with pytest.raises(InputError, match=f"{url} has another vocabulary.*{message}"):
                await teacher.check_vocabulary()
