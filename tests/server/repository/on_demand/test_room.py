"""Which models leave for others."""

from hypothesis import given
from hypothesis import strategies as st

from inferlane.server.repository.on_demand.backoff import delay
from inferlane.server.repository.on_demand.room import Limits, Size, choose_victims, fits

SIZES = st.builds(Size, st.integers(1, 60), st.booleans())


def sizes(**nbytes):
    return {name: Size(size) for name, size in nbytes.items()}


def test_the_least_recently_used_go_and_only_as_many_as_needed():
    present, limits = sizes(a=10, b=50, c=30), Limits(nbytes=100)
    assert choose_victims(present, sizes(d=10), "abc", limits) == []
    assert choose_victims(present, sizes(d=20), "abc", limits) == ["a"]
    assert choose_victims(present, sizes(d=50), "abc", limits) == ["b"]
    assert choose_victims(present, sizes(d=70), "abc", limits) == ["a", "b"]
    assert choose_victims(present, sizes(d=70), "ac", limits) is None


def test_an_estimate_over_the_budget_is_tried_alone():
    assert choose_victims(sizes(a=1), sizes(b=500), "a", Limits(nbytes=100)) == ["a"]


def test_models_that_call_others_leave_a_place_free():
    caller, limits = Size(calls_models=True), Limits(models=2)
    assert not fits({"a": caller}, {"b": caller}, limits)
    assert fits({"a": caller}, {"b": Size()}, limits)
    assert fits({}, {"a": caller, "b": caller}, limits)


@given(
    st.dictionaries(st.sampled_from("abcdef"), SIZES),
    st.dictionaries(st.sampled_from("efgh"), SIZES, min_size=1, max_size=2),
    st.builds(Limits, st.integers(2, 6), st.integers(0, 200)),
)
def test_with_every_model_idle_there_is_room_and_no_victim_could_have_stayed(
    present, needed, limits
):
    victims = choose_victims(present, needed, list(present), limits)
    staying = {name: size for name, size in present.items() if name not in victims}
    assert fits(staying, needed, limits)
    assert not any(fits({**staying, name: present[name]}, needed, limits) for name in victims)


def test_the_back_off_doubles_up_to_a_minute():
    assert [delay(failures) for failures in (1, 2, 3, 7, 10_000)] == [1, 2, 4, 60, 60]
