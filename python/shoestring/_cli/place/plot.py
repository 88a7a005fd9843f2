"""Each rank's load, as bars."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from shoestring.placement import Placement


def draw(ours: Placement, greedy: Placement, budget: int | None) -> Figure:
    """Draws one panel for each cost, with both placements side by side."""
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    titles = "bytes of updates", "work of a refresh", "bytes of state"
    for cost, axes in enumerate(figure.subplots(1, 3)):
        for shift, label, shown in [(-0.2, "balanced", ours), (0.2, "greedy", greedy)]:
            places = [rank + shift for rank in range(len(shown.loads))]
            axes.bar(places, [float(load[cost]) for load in shown.loads], 0.4, label=label)
        axes.axhline(ours.bound[cost], linestyle=":", color="black", label="lower bound")
        axes.set(title=titles[cost], xlabel="rank")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(EngFormatter(unit="" if cost == 1 else "B"))
    if budget is not None:
        axes.axhline(budget, color="red", label="budget")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure
