import pytest
import safetensors.torch

from tests.support import tiny_module
from tokenwire.clients import Snapshot
from tokenwire.core import InputError
from tokenwire.models._causal import CausalModel


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("llama", {}, None),
        ("qwen3", {}, None),
        ("gpt2", {}, None),
        ("mistral", {"sliding_window": 16}, "it has windowed attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "not all of its layers are full attention"),
        ("bloom", {}, "it does not follow a tree's mask"),
    ],
)
def test_trees_are_used_only_where_they_are_right(kind, settings, reason):
    assert CausalModel(tiny_module(kind, **settings)).no_tree_reason == reason


def test_checkpoint_that_lacks_a_tensor_is_refused_and_not_filled_at_random(tmp_path):
    tiny_module().save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if name != "model.norm.weight"},
        tmp_path / "model.safetensors",
    )
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        CausalModel.load(tmp_path)


def test_streamed_weights_are_a_file_that_safetensors_reads():
    module = tiny_module()
    weights = CausalModel(module).weights()
    snapshot = Snapshot()
    snapshot.update(weights)
    tensors = safetensors.torch.load(b"".join(snapshot.file(delta=False)[0]))
    assert tensors.keys() == dict(module.named_parameters()).keys()
    assert all(tensors[name].equal(parameter) for name, parameter in module.named_parameters())
