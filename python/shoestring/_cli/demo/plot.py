"""Accuracy against uploaded bytes."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from shoestring._demo.federated import Round


def draw(histories: dict[str, list[Round]]) -> Figure:
    """Draws one curve for each run, with a dot for each round."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, history), colour in zip(histories.items(), ("dimgray", "tab:blue"), strict=True):
        uploaded = [past.uploaded for past in history]
        axes.plot(uploaded, [past.accuracy for past in history], ".-", color=colour, label=name)
    axes.set(
        title="Federated averaging on Fashion-MNIST",
        xlabel="bytes uploaded by all clients",
        xscale="log",
        ylabel="test accuracy",
    )
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure
