from hypothesis import given
from hypothesis import strategies as st

from tokenwire.core import PrefixTree
from tokenwire.core._tree import cut_to_budget

batches = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10)


def distinct_prefixes(sequences):
    return len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})


@given(batches)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_own_sequence(sequences):
    tree = PrefixTree()
    paths = [tree.add(tokens) for tokens in sequences]
    assert len(tree) == distinct_prefixes(sequences)
    mask = tree.mask()
    for tokens, path in zip(sequences, paths, strict=True):
        assert [tree.tokens[node] for node in path] == tokens
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            assert mask[node].nonzero()[0].tolist() == path[: depth + 1]
    for start in range(len(tree)):
        assert (tree.mask(start) == mask[start:]).all()


@given(batches)
def test_subtree_keeps_the_relations_of_its_nodes(sequences):
    tree = PrefixTree()
    paths = [tree.add(tokens) for tokens in sequences]
    kept = sorted({node for path in paths[::2] for node in path})
    subtree = tree.subtree(kept)
    assert subtree.tokens == [tree.tokens[node] for node in kept]
    assert (subtree.mask() == tree.mask()[kept][:, kept]).all()


@given(batches, st.integers(1, 30))
def test_cutting_loses_nothing_and_fills_each_tree_up_to_the_budget(sequences, budget):
    groups = cut_to_budget(sequences, budget)
    assert sorted(index for group in groups for index in group) == list(range(len(sequences)))
    for group, following in zip(groups, [*groups[1:], None], strict=True):
        own = [sequences[i] for i in group]
        assert distinct_prefixes(own) <= max(budget, len(own[0]) + max(budget // 2, *map(len, own)))
        if following:
            assert distinct_prefixes([*own, sequences[following[0]]]) > max(budget, len(own[0]) + budget // 2)


def test_long_prompt_is_not_run_for_each_reply():
    sequences = [[0] * 8000 + [reply] * 1000 for reply in range(1, 17)]
    assert [len(group) for group in cut_to_budget(sequences, 1024)] == [9, 7]
