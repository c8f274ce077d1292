from faltung.core.cache import BoundedCache


def test_the_oldest_entries_are_forgotten():
    cache = BoundedCache(3)
    for number in range(10):
        assert cache.remember(number, -number) == -number
    assert cache == {7: -7, 8: -8, 9: -9}
