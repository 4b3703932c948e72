import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenwire.learner._packing import Tree, cut_to_budget

# 256 and 1 sort the other way round as little-endian bytes.
batches = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), min_size=1, max_size=10)


def arrays(sequences):
    return [np.array(tokens) for tokens in sequences]


def distinct_prefixes(sequences):
    return len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})


@given(batches)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_own_sequence(sequences):
    tree = Tree(arrays(sequences))
    assert len(tree) == distinct_prefixes(sequences)
    for tokens, path in zip(sequences, tree.paths, strict=True):
        assert (tree.tokens[path].tolist(), tree.depths[path].tolist()) == (tokens, list(range(len(tokens))))
        for depth, node in enumerate(path):
            assert [key for key in range(node + 1) if node < tree.ends[key]] == path[: depth + 1].tolist()
    assert [node for path, length in tree.runs for node in path[-length:]] == list(range(len(tree)))


@given(batches, st.integers(1, 30))
def test_cutting_loses_nothing_and_fills_each_tree_up_to_the_budget(sequences, budget):
    groups = cut_to_budget(arrays(sequences), budget)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for group, following in zip(groups, [*groups[1:], None], strict=True):
        own = [sequences[i] for i in group]
        assert distinct_prefixes(own) <= max(budget, len(own[0]) + max(budget // 2, *map(len, own)))
        if following:
            assert distinct_prefixes([*own, sequences[following[0]]]) > max(budget, len(own[0]) + budget // 2)


def test_long_prompt_is_not_run_for_each_reply():
    sequences = [[0] * 8000 + [reply] * 1000 for reply in range(1, 17)]
    assert [len(group) for group in cut_to_budget(arrays(sequences), 1024)] == [9, 7]


def test_ranks_get_even_shares_in_no_more_rounds_than_they_need():
    sequences = arrays([first] * 1000 for first in range(48))
    assert [len(group) for group in cut_to_budget(sequences, 16_384, ranks=8)] == [6] * 8
    assert [len(group) for group in cut_to_budget(sequences, 16_384, ranks=2)] == [12] * 4
