from hypothesis import given
from hypothesis import strategies as st

from ratatoskr.core.narrowing import smallest


@given(st.sets(st.integers(0, 199), max_size=2))
def test_the_culprits_are_found_in_few_tries(culprits):
    tries = []
    assert smallest(range(200), lambda some: tries.append(some) or culprits <= set(some)) == sorted(culprits)
    assert len(tries) <= 1 + 9 * len(culprits)


def test_a_failure_by_size_ends_soon():
    tries = []
    assert len(smallest(range(200), lambda some: tries.append(some) or len(some) >= 120)) == 120
    assert len(tries) < 40
