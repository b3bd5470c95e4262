"""`quick(n)` favours no row of a table."""

import collections

from tests.support.sampling import sampled


def cases(test):
    return [f"test_{test}[{row}]" for row in range(4)]


def test_tests_that_share_a_table_take_each_row_about_as_often():
    rows = collections.Counter(cases(test).index(*sampled(cases(test), 1, seed=0)) for test in range(400))
    assert all(rows[row] > 70 for row in range(4))


def test_other_seeds_reach_every_row():
    assert {name for seed in range(40) for name in sampled(cases(0), 1, seed)} == set(cases(0))


def test_the_order_of_collection_does_not_matter():
    assert sampled(cases(0), 2, seed=0) == sampled(cases(0)[::-1], 2, seed=0)
