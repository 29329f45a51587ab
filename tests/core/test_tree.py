from hypothesis import given

from etude.core.tree import TokenTree
from tests import trees


def test_a_small_tree_by_hand():
    tree = TokenTree.of([[1, 2, 3], [1, 2, 4, 5], [1, 2, 3], [9]])
    assert tree.tokens.tolist() == [1, 2, 3, 4, 5, 9]
    assert tree.positions.tolist() == [0, 1, 2, 2, 3, 0]
    assert tree.ends.tolist() == [5, 5, 3, 5, 5, 6]


@given(trees.sequences(most=10))
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_own_past(sequences):
    tree = TokenTree.of(sequences)
    assert len(tree) == len({tuple(s[: i + 1]) for s in sequences for i in range(len(s))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence
        for depth, node in enumerate(path):
            assert tree.ancestors(node).tolist() == path[:depth].tolist()
