import pytest

from nas3d.backends.timing import Timing
from nas3d.extraction.aim import Aim


def test_a_fit_leaves_room_for_the_tail_and_for_cold_caches():
    aim = Aim(100)
    assert aim.fits(Timing(85, 100, 9))
    assert not aim.fits(Timing(70, 101, 9))
    assert not aim.fits(Timing(90, 91, 9))


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_model_that_is_off_by_a_factor_is_corrected_at_once(factor):
    aim = Aim(100)
    aim.correct(82, Timing(82 * factor, 82 * factor, 9))
    assert aim.limit_ms == pytest.approx(82 / factor)


def test_a_long_tail_counts_more_each_time_that_it_recurs():
    aim, limits = Aim(100), []
    for _ in range(3):
        aim.correct(80, Timing(80, 300, 9))
        limits.append(aim.limit_ms)
    assert limits == pytest.approx([76, 100 / 1.55, 100 / 1.85])


def test_it_never_aims_at_what_was_refused():
    aim = Aim(100)
    aim.correct(80, Timing(160, 160, 9))
    aim.correct(40, Timing(20, 20, 9))
    assert aim.limit_ms == 60
