"""The host's side of the CUDA back ends: their tiles, and the sampler's radix cache."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from etude.core.tree import TokenTree, prefix_order
from etude.model.cuda.tiles import TileShape, TileShapes, plan_tree
from etude.sampler.paged import tiles
from etude.sampler.paged.kv_cache import SCRATCH_SLOT, RadixCache
from tests import trees


@given(trees.sequences(), st.sampled_from([1, 7, 40]), st.sampled_from([None, 5, 100]))
def test_the_learners_tiles_have_each_visible_pair_once_and_mask_what_is_hidden(
    sequences, stretch, window
):
    tree = TokenTree.of([np.repeat(sequence, stretch) for sequence in sequences])
    visible = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        back = np.arange(len(path))[:, None] - np.arange(len(path))
        visible[path[:, None], path] = (back >= 0) & (back < (window or len(tree)))
    shapes = TileShapes(*(TileShape(*size, 4, 1) for size in ((8, 8), (16, 4), (8, 2))))
    table, starts, edges = plan_tree(tree, window, shapes, 1)
    for shape, (at, count), pairs in zip(
        shapes, starts, (visible, visible, visible.T), strict=True
    ):
        met, listed = np.zeros(pairs.shape, int), table[at : at + 5 * count].reshape(-1, 5)
        for block, _, first, masked, last in listed:
            rows = slice(block * shape.rows, (block + 1) * shape.rows)
            for i in range(first, last, 2):
                others = slice(table[i], table[i + 1])
                met[rows, others] += pairs[rows, others] if i >= masked else 1
                assert i >= masked or others.stop <= len(tree)
        assert np.array_equal(met, pairs)
    assert sorted(listed[:, 1]) == list(range(table[-1]))
    assert all(table[edges + b] <= place < table[edges + b + 1] for b, place, *_ in listed)


def planned(sequences, width, grown=0):
    """Each sequence's slots, in the batch's order, and the plan for them."""
    paths = TokenTree.of(sequences).paths
    paths = [paths[i] for i in prefix_order(paths)]
    lengths = [len(path) + 1 + grown for path in paths]
    return paths, tiles.plan_decode(paths, lengths, range(len(paths)), width)


@given(trees.sequences(24), st.sampled_from([1, 9, 70]), st.sampled_from([1, 2, 5, 32]))
def test_every_query_meets_each_of_its_keys_once_in_a_part_of_its_own(sequences, stretch, width):
    paths, plan = planned([np.repeat(s, stretch) for s in sequences], width, grown=stretch)
    assert max(len(plan.shared), len(plan.private)) <= tiles.max_tiles(len(paths))
    for query, path in enumerate(paths):
        own = [t for t in plan.shared + plan.private if t.first <= query < t.first + t.queries]
        assert sorted(tile.part for tile in own) == list(range(plan.parts[query]))
        assert len(own) <= tiles.MAX_PARTS
        own.sort(key=lambda tile: tile.start)
        assert [tile.start for tile in own] + [tiles.OPEN] == [0] + [tile.end for tile in own]
        for tile in own:
            keys = slice(tile.start, tile.end)
            assert tile.queries <= width
            assert np.array_equal(paths[tile.table_row][keys], path[keys])


def test_a_groups_prompt_is_read_once_and_the_opening_once_for_four_groups():
    document = [[0] * 1536 + [task] * 512 for task in range(1, 17) for _ in range(8)]
    paths, plan = planned(document, width=32)
    reads = Counter(slot for t in plan.shared for slot in paths[t.table_row][t.start : t.end])
    assert Counter(reads.values()) == {4: 1536, 1: 16 * 512}
    assert {tile.start for tile in plan.private} == {2048}


@given(trees.sequences(12), st.integers(1, 60), st.data())
def test_the_radix_cache_loses_no_slot_and_hands_out_none_that_is_in_use(sequences, size, data):
    cache, holds, pinned = RadixCache(size), {}, []
    for sequence in map(np.array, sequences):
        if pinned and data.draw(st.booleans()):
            cache.unpin(pinned.pop(data.draw(st.integers(0, len(pinned) - 1)))[0])
        node, slots = cache.match(cache.root, sequence)
        cache.pin(node)
        in_use = {*slots, *(slot for _, path in pinned for slot in path)}
        fresh = cache.take(len(sequence) - len(slots))
        assert (fresh is None) == (len(sequence) - len(slots) > size - len(in_use))
        if fresh is not None:
            assert not {*in_use, SCRATCH_SLOT} & set(fresh)
            holds |= {slot: list(sequence[: i + 1]) for i, slot in enumerate(fresh, len(slots))}
            tip = cache.insert(node, sequence[len(slots) :], fresh)
            cache.pin(tip)
            pinned.append((tip, [*slots, *fresh]))
        cache.unpin(node)
        for i, slot in enumerate(slots):
            assert holds[slot] == list(sequence[: i + 1])
    for node, _ in pinned:
        cache.unpin(node)
    assert sorted(cache.take(size)) == list(range(1, size + 1))


def test_the_least_recently_used_leaf_is_evicted_from_its_end():
    cache = RadixCache(9)
    for tokens in ([1, 2, 3], [4, 5, 6], [7, 8, 9]):
        cache.insert(cache.root, np.array(tokens), cache.take(3))
    cache.pin(used := cache.match(cache.root, np.array([1, 2, 3]))[0])
    cache.unpin(used)
    cache.take(4)
    kept = [len(cache.match(cache.root, np.arange(i, i + 3))[1]) for i in (1, 4, 7)]
    assert kept == [3, 0, 2]
