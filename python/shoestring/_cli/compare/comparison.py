"""The findings of `shoestring compare`, as tables and as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any

from rich.table import Table

from shoestring._cli.compare.trials import Trial
from shoestring._cli.display import console, plain_table
from shoestring._cli.quantities import format_ratio, format_shape, format_size
from shoestring._cli.terminal import printable, say

_WORST_TENSORS = 5


@dataclass
class Comparison:
    """Trials on an update of `nbytes`, and why some settings were refused."""

    nbytes: int
    trials: list[Trial] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)

    def print(self, title: str) -> None:
        """Prints all trials, then the worst tensors at the best effort's middle budget."""
        say(f"{title}: {format_size(self.nbytes)}")
        console().print(self._trials_table())
        say("On a link faster than the last column, it is quicker not to pack.")
        for budget, reason in self.refused.items():
            say(f"{budget}: {reason}")

        lossy = [
            trial
            for trial in self.trials
            if trial.setting.options.get("effort") == "best" and trial.distortion.noise > 0
        ]
        if lossy:
            middle = lossy[len(lossy) // 2]
            console().line()
            say(f"The tensors with the most error at {middle.setting.budget}, best effort:")
            console().print(_worst_table(middle))

    def curves(self) -> dict[str, list[tuple[int, float]]]:
        """Gives each codec's points of bytes and SNR."""
        curves: dict[str, list[tuple[int, float]]] = {}
        for trial in self.trials:
            point = (trial.packet.nbytes, trial.distortion.snr)
            curves.setdefault(trial.setting.codec, []).append(point)
        return curves

    def as_json(self) -> dict[str, Any]:
        """Gives what `--json` prints. An SNR that is not finite becomes null."""
        return {
            "nbytes": self.nbytes,
            "trials": [self._trial_json(trial) for trial in self.trials],
            "refused": self.refused,
        }

    def _trial_json(self, trial: Trial) -> dict[str, Any]:
        def finite(snr: float) -> float | None:
            return snr if math.isfinite(snr) else None

        return {
            "codec": trial.setting.codec,
            "budget": trial.setting.budget or None,
            "nbytes": trial.packet.nbytes,
            "snr": finite(trial.distortion.snr),
            "exact": trial.distortion.noise == 0,
            "pack_seconds": trial.pack_seconds,
            "unpack_seconds": trial.unpack_seconds,
            "pays_below_bits_per_second": trial.pays_below(self.nbytes),
            "tensors": [
                {"name": e.name, "codec": e.codec, "nbytes": e.nbytes, "snr": finite(d.snr)}
                for e, d in zip(trial.packet.entries, trial.distortions, strict=True)
            ],
        }

    def _trials_table(self) -> Table:
        table = plain_table()
        table.add_column("setting", overflow="fold")
        for heading in ("bytes", "ratio", "SNR", "pack", "unpack", "pays below"):
            table.add_column(heading, justify="right", no_wrap=True)
        for trial in self.trials:
            table.add_row(
                f"{trial.setting.codec} {trial.setting.budget}",
                format_size(trial.packet.nbytes),
                format_ratio(self.nbytes, trial.packet.nbytes),
                _format_snr(trial.distortion.snr),
                _format_seconds(trial.pack_seconds),
                _format_seconds(trial.unpack_seconds),
                _format_link(trial.pays_below(self.nbytes)),
            )
        return table


def _worst_table(trial: Trial) -> Table:
    table = plain_table()
    table.add_column("tensor", overflow="fold")
    for heading in ("shape", "codec"):
        table.add_column(heading, no_wrap=True)
    for heading in ("bytes", "SNR", "of error"):
        table.add_column(heading, justify="right", no_wrap=True)
    pairs = zip(trial.packet.entries, trial.distortions, strict=True)
    for entry, distortion in sorted(pairs, key=lambda pair: -pair[1].noise)[:_WORST_TENSORS]:
        if distortion.noise > 0:
            table.add_row(
                _shortened(printable(entry.name or ""), console().width - 56),
                format_shape(entry.shape or ()),
                entry.codec,
                f"{entry.nbytes:,}",
                _format_snr(distortion.snr),
                f"{(distortion.noise / trial.distortion.noise) ** 2:.1%}",
            )
    return table


def _shortened(name: str, width: int) -> str:
    """Keeps the end, which tells one layer from the next."""
    return name if len(name) <= width else f"…{name[-max(width - 1, 15) :]}"


def _format_snr(snr: float) -> str:
    return "exact" if snr == math.inf else f"{snr:.1f} dB"


def _format_seconds(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds >= 0.9995
        else f"{1000 * seconds:.{1 if seconds < 0.01 else 0}f} ms"
    )


def _format_link(bits_per_second: float) -> str:
    return f"{format_size(bits_per_second)[:-1]}bit/s" if bits_per_second else "never"
