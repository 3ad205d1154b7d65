"""What a conversion did: as JSON, and as a few lines for a person."""

from dataclasses import dataclass
from math import sqrt
from typing import TypedDict

_WORST = 3


@dataclass
class Change:
    squares: float = 0
    squared_error: float = 0

    @property
    def error(self) -> float:
        return sqrt(self.squared_error / self.squares) if self.squares else 0.0


class Layer(TypedDict):
    name: str
    shape: list[int]
    format: str
    error: float
    """The RMS of the change over the RMS of the weight."""


class Report(TypedDict):
    source: str
    target: str
    source_format: str
    format: str
    group_size: int | None
    source_bytes: int
    target_bytes: int
    """Like the one before, of the tensors."""
    seconds: float
    error: float
    """Over all of `layers`."""
    layers: list[Layer]
    """Those that were converted."""
    copied: list[str]
    notes: list[str]


def summary(report: Report) -> list[str]:
    from rich.filesize import decimal

    sizes = f"{decimal(report['source_bytes'])} of {report['source_format']} to {decimal(report['target_bytes'])}"
    lines = [
        *report["notes"],
        f"{report['target']}: {sizes} of {report['format']} in {report['seconds']:.1f} s",
        f"{len(report['layers']):,} layers converted, with an error of {report['error']:.3g}",
        f"{len(report['copied']):,} tensors copied as they were",
    ]
    worst = sorted((each for each in report["layers"] if each["error"]), key=lambda each: -each["error"])[:_WORST]
    return [*lines, *["worst layers:"] * bool(worst), *(f"  {each['error']:.4f}  {each['name']!r}" for each in worst)]
