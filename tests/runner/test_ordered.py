import threading

import pytest

from stoker.runner.ordered import map_in_order


@pytest.mark.parametrize("threads", [0, 2, 5])
def test_results_come_in_order_and_few_items_are_in_hand(threads):
    drawn = []
    items = (drawn.append(number) or number for number in range(200))
    for number, result in enumerate(map_in_order(str, items, threads)):
        assert result == str(number) and len(drawn) <= number + threads + 1
    assert len(drawn) == 200


def test_the_threads_work_at_once():
    together = threading.Barrier(3, timeout=30)
    assert sorted(map_in_order(lambda _: together.wait(), range(3), 3)) == [0, 1, 2]


def test_no_call_is_still_running_once_it_is_left():
    begun, ended = threading.Barrier(2, timeout=30), []

    def work(item):
        begun.wait()
        threading.Event().wait(1.2 * item)  # longer than a loader would wait at its close
        ended.append(item)

    next(results := map_in_order(work, range(2), 2))
    results.close()
    assert sorted(ended) == [0, 1]


@pytest.mark.parametrize(("bad_item", "error", "before"), [(3, ZeroDivisionError, 3), (99, KeyError, 5)])
def test_the_earliest_failure_is_raised_in_its_turn_and_no_thread_stays(bad_item, error, before, our_threads):
    def items():
        yield from range(5)
        raise KeyError

    results = []
    with pytest.raises(error):
        results.extend(map_in_order(lambda item: 1 / (item - bad_item), items(), 4))
    assert len(results) == before and not our_threads()
