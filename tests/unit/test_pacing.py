import pytest

from inferlane.scheduling.pacing import MAX_HOLD_SECONDS, Pace


class Traffic:
    """Arrivals at a steady rate, while the loop takes a share of a core."""

    def __init__(self, rate, share):
        self.now, self.rate, self.share = 1.0, rate, share
        self.pace = Pace(lambda: self.now * self.share)

    def bursts(self, seconds, in_flight):
        sizes, waiting, end = [], 0, self.now + seconds
        while self.now < end:
            self.now += 1 / self.rate
            waiting += 1
            if self.pace.holds(self.now, waiting, is_alone=in_flight == 1):
                if waiting < in_flight:
                    continue
                self.now += MAX_HOLD_SECONDS
                self.pace.on_timeout(self.now)
                waiting = -waiting
            sizes.append(waiting)
            waiting = 0
        return sizes  # negative for one that waited in vain


def test_a_saturated_loop_sends_bursts_and_stops_when_the_load_does():
    traffic = Traffic(4000, 0.9)
    assert traffic.bursts(1, 32)[-1] == 16
    traffic.now += 1
    assert set(traffic.bursts(1, 1)) == {1}


@pytest.mark.parametrize(
    ("rate", "share", "in_flight"), [(4000, 1, 1), (4000, 0.3, 32), (300, 1, 32)]
)
def test_nothing_is_held_for_a_lone_client_an_idle_loop_or_a_low_rate(rate, share, in_flight):
    assert set(Traffic(rate, share).bursts(2, in_flight)) == {1}


def test_clients_with_few_in_flight_seldom_wait_in_vain():
    assert 0 < sum(size < 0 for size in Traffic(4000, 0.9).bursts(10, 3)) <= 6
