"""Random sets of sequences that share prefixes, for property-based tests."""

from hypothesis import strategies as st

from etude.core.engines import Branch


@st.composite
def sequences(draw, most=6):
    """Each grows out of an earlier one. Repeats, prefixes and separate roots all come up."""
    made = []
    for _ in range(draw(st.integers(1, most))):
        parent = draw(st.sampled_from([[], *made]))
        stem = parent[: len(parent) - draw(st.integers(0, len(parent)))]
        fresh = st.lists(st.integers(0, 40), min_size=max(2 - len(stem), 0), max_size=14)
        made.append(stem + draw(fresh))
    return made


@st.composite
def branches(draw, most=6):
    return [
        Branch(tokens, sorted(draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1))))
        for tokens in draw(sequences(most))
    ]
