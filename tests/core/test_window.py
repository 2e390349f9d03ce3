"""The credit window, alone and between a worker and a consumer that pauses at random."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from inferlane.core.request import Pauser
from inferlane.core.window import Window
from inferlane.ipc.messages import WINDOW_BYTES
from inferlane.server.scheduling.flow import Flow

seeds = st.randoms(use_true_random=True)


@given(st.integers(1, 100), seeds)
def test_it_closes_when_full_and_reopens_only_when_half_is_taken(size, random):
    changes, outstanding, is_open = [], deque(), True
    window = Window(size, lambda: changes.append(window.is_open))
    expected = []
    for _ in range(200):
        if outstanding and random.random() < 0.5:
            window.drain(outstanding.popleft())
        else:
            outstanding.append(random.randint(1, size))
            window.fill(outstanding[-1])
        if (sum(outstanding) >= size) if is_open else (2 * sum(outstanding) <= size):
            expected.append(is_open := not is_open)
        assert (window.nbytes, window.is_open, changes) == (sum(outstanding), is_open, expected)


@given(st.sampled_from([600, 100_000, 3 * WINDOW_BYTES]), st.sampled_from(Pauser), seeds)
def test_a_chain_of_windows_bounds_memory_and_loses_nothing(largest, pauser, random):
    """A producer, a socket each way with any delay, the server's `Flow` and a slow consumer."""
    count, consumer_size = 300, 2 * WINDOW_BYTES
    costs = [random.randint(512, largest) for _ in range(count)]
    unsent, in_socket, credits, unread, read = deque(costs), deque(), deque(), deque(), []
    producer, flow = Window(WINDOW_BYTES), Flow()

    def send_credit():
        if credit := flow.take_credit():
            credits.append(credit)

    def on_consumer_window():
        flow.set_paused(None if consumer.is_open else pauser)
        send_credit()

    def produce():
        in_socket.append(unsent.popleft())
        producer.fill(in_socket[-1])

    def arrive():
        unread.append(cost := in_socket.popleft())
        consumer.fill(cost)
        flow.receive(cost)
        send_credit()

    def consume():
        read.append(unread.popleft())
        consumer.drain(read[-1])

    def take_credit():
        producer.drain(credits.popleft())

    consumer = Window(consumer_size, on_consumer_window)
    speeds = {step: random.choice([1, 30]) for step in (produce, arrive, consume, take_credit)}
    while len(read) < count:
        can = (unsent and producer.is_open, in_socket, unread, credits)
        possible = [step for step, is_possible in zip(speeds, can, strict=True) if is_possible]
        assert possible, "everybody waits"
        random.choices(possible, [speeds[step] for step in possible])[0]()
        assert sum(in_socket) + sum(unread) < WINDOW_BYTES + consumer_size + 2 * largest
    assert read == costs


def test_an_extension_is_credit_for_a_stream_that_waits_for_a_model_but_not_for_a_client():
    flow = Flow()
    flow.set_paused(Pauser.MODEL)
    flow.extend(2 * WINDOW_BYTES)
    given = []
    for _ in range(3):
        flow.receive(WINDOW_BYTES)
        given.append(flow.take_credit())
    assert given == [WINDOW_BYTES, WINDOW_BYTES, 0]
    flow.extend(WINDOW_BYTES)
    flow.set_paused(Pauser.CLIENT)
    assert flow.take_credit() == 0
