import asyncio

import pytest

from quantwire import UnavailableError
from quantwire_service.runtime import admission
from quantwire_service.runtime.admission import Budget, Ticket


def in_a_loop(test):
    return lambda: asyncio.run(test())


@in_a_loop
async def test_calls_that_wait_on_each_other_do_not_all_time_out():
    budget = Budget(100)
    first, second = Ticket(budget), Ticket(budget)
    assert first.charge(40) is second.charge(40) is None
    waiting = first.charge(40)
    with pytest.raises(UnavailableError):
        second.charge(40)
    second.release()
    await waiting
    assert budget.held == 80


@in_a_loop
async def test_small_calls_do_not_starve_a_large_one():
    budget = Budget(100)
    running, large, small = Ticket(budget), Ticket(budget), Ticket(budget)
    running.charge(50)
    large_turn, small_turn = large.charge(100), small.charge(1)
    running.release()
    assert large_turn.done() and not small_turn.done()
    large.release()
    await small_turn


@in_a_loop
async def test_a_call_that_is_under_way_goes_before_a_new_one():
    budget = Budget(100)
    running, under_way, new = Ticket(budget), Ticket(budget), Ticket(budget)
    assert running.charge(60) is under_way.charge(20) is None
    new_turn, next_turn = new.charge(70), under_way.charge(70)
    running.release()
    assert next_turn.done() and not new_turn.done()
    await next_turn
    new_turn.cancel()


@in_a_loop
async def test_freed_memory_is_kept_for_the_first_in_line():
    budget = Budget(100)
    first, second, large, small = (Ticket(budget) for _ in range(4))
    assert first.charge(50) is second.charge(50) is None
    large_turn, small_turn = large.charge(100), small.charge(40)
    first.release()
    assert not small_turn.done()
    second.release()
    await large_turn
    small_turn.cancel()


@in_a_loop
async def test_a_deadlock_that_forms_later_costs_one_call_at_once():
    budget = Budget(100)
    running, first, second = Ticket(budget), Ticket(budget), Ticket(budget)
    assert running.charge(10) is first.charge(40) is second.charge(40) is None
    first_turn, second_turn = first.charge(40), second.charge(40)
    running.release()
    assert isinstance(second_turn.exception(), UnavailableError)
    second.release()
    await first_turn


@in_a_loop
async def test_the_queue_is_bounded():
    budget = Budget(1)
    Ticket(budget).charge(1)
    queued = [Ticket(budget).charge(1) for _ in range(admission.MAX_WAITING)]
    with pytest.raises(UnavailableError):
        Ticket(budget).charge(1)
    for each in queued:
        each.cancel()
    await asyncio.sleep(0)
    assert not budget.waiting
