import pytest

import faltung
from support import processes


@pytest.mark.parametrize(("ours", "openmp", "expected"), [(5, 3, 5), (None, "3,2", 3), ("many", 3, 3), (0, None, 1)])
def test_the_default_is_our_variable_else_openmps_else_the_quota(ours, openmp, expected):
    script = """
        import faltung
        faltung.core.settings.container_quota = lambda: 1
        print(faltung.get_num_threads())
    """
    assert int(processes.run(script, FALTUNG_NUM_THREADS=ours, OMP_NUM_THREADS=openmp)) == expected


def test_the_thread_count_can_be_set():
    faltung.set_num_threads(3)
    assert faltung.get_num_threads() == 3


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None, 10**6])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(faltung.ShapeError, match="number of threads"):
        faltung.set_num_threads(count)
