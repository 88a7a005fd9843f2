"""A plan's memory over time, and the time of a step at each budget."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from shoestring import recompute


def draw(found: recompute.Plan, budget: int, curve: list[tuple[int, float]]) -> Figure:
    """Draws the plan that was found for `budget`. `curve` is from `recompute.tradeoff`."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    over_time, by_budget = figure.subplots(1, 2)
    for label, shown in [("no recomputation", recompute.plan(found.chain, 2**63)), ("plan", found)]:
        replay = recompute.simulate(found.chain, shown.schedule)
        over_time.step([0, *replay.ends], [replay.nbytes[0], *replay.nbytes], label=label)
    over_time.axhline(budget, linestyle=":", color="black", label="budget")
    over_time.set(xlabel="time", ylabel="memory", ylim=0)
    over_time.yaxis.set_major_formatter(EngFormatter(unit="B"))
    over_time.legend()

    by_budget.step(*zip(*curve, strict=True), where="post", marker="." if len(curve) < 50 else "")
    by_budget.plot(found.peak, found.time, "o", color="C1")
    by_budget.set(xlabel="budget", ylabel="time of a step")
    by_budget.xaxis.set_major_formatter(EngFormatter(unit="B"))
    return figure
