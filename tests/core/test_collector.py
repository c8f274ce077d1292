import gc

import pytest

from faltung.core.collector import collector_paused
from support import processes


def test_a_pause_ends_with_its_outermost_block_even_on_an_error():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_a_forked_child_collects_again_and_a_collector_that_is_off_stays_off():
    processes.run("""
        import gc
        from faltung.core.collector import collector_paused
        with collector_paused():
            in_child(lambda: gc.isenabled() or os._exit(1))
        gc.disable()
        with collector_paused():
            pass
        assert not gc.isenabled()
    """)
