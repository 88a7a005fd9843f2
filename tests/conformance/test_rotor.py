"""ColossalAI's Rotor solver, where it is right, and its editing of schedules."""

import dataclasses

import pytest

import shoestring
from shoestring.recompute import Chain, Schedule, plan, simulate
from vectors import each

FIELDS = [field.name for field in dataclasses.fields(Chain)]


@each("rotor", "chains")
def test_plans_take_the_least_time(case):
    chain = Chain(*(case[name] for name in FIELDS))
    for expected in case["cases"] + case["improved"]:
        if expected["makespan"] is None:
            with pytest.raises(shoestring.BudgetTooSmall) as refusal:
                plan(chain, expected["budget"])
            assert refusal.value.minimum == case["min_budget"]
            continue
        assert simulate(chain, expected["schedule"])[:2] == (expected["peak"], expected["makespan"])
        peak, time, *_ = simulate(chain, plan(chain, expected["budget"]).schedule)
        assert peak <= expected["budget"]
        assert time == expected["makespan"]
    assert plan(chain, 2**60).peak == case["store_all_peak"]


@each("rotor", "slots")
def test_the_budget_is_cut_into_the_same_slots(case):
    unit = plan(Chain([], [0], [0], [0], [], [0]), case["budget"], slots=case["slots"]).slot_bytes
    assert unit == case["unit"]
    assert [-(-size // unit) for size in case["sizes"]] == case["rounded"]


@each("sequence_ops")
def test_schedules_are_edited_alike(case):
    schedule, sizes = Schedule(case["sequence"]), [0] * len(case["btime"])
    chain = Chain(case["ftime"], case["btime"], sizes, sizes, sizes[1:], sizes)
    assert str(schedule) == case["flat"]
    assert (schedule.makespan(chain), schedule.makespan()) == (
        case["makespan"],
        case["unit_makespan"],
    )
    assert case["shifted"] in (None, str(schedule.shifted(case["shift_by"])))
    assert str(schedule.without_leading_write()) == case["without_leading_write"]
    if case["without_suffix"] == "error":
        with pytest.raises(shoestring.Error):
            schedule.without_suffix()
    else:
        rest, start = schedule.without_suffix()
        assert {"ops": str(rest), "start": start} == case["without_suffix"]


@each("sequence_ops", "chain_lengths")
def test_lengths_must_fit(case):
    arrays = [[1] * length for length in case["lengths"]]
    if case["valid"]:
        assert len(Chain(*arrays).ftime) == case["lengths"][0]
    else:
        with pytest.raises(shoestring.Error, match="values, but"):
            Chain(*arrays)
