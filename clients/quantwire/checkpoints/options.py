"""What a conversion is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from quantwire.checkpoints.formats.base import is_size
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.weights import FLOAT_FORMATS, FORMATS, TargetFormat

TARGETS: tuple[str, ...] = get_args(TargetFormat)
GROUPED = ("w8a16", "w4a16", "w4a16-asym")


@dataclass(frozen=True)
class Options:
    to: str
    group_size: int | None
    skip: Sequence[str]
    signed_scales: bool

    def __post_init__(self) -> None:
        if self.to not in TARGETS:
            raise ArgumentError(f"the format is {show(self.to)}; expected one of {', '.join(TARGETS)}")
        if self.signed_scales and self.to != "w4a16":
            raise ArgumentError(f"signed scales are for w4a16, and the format is {self.to}")
        if not all(isinstance(each, str) for each in self.skip):
            raise ArgumentError(f"skip is {show(self.skip)}; expected globs on the names of modules")
        if self.skip and self.to in FLOAT_FORMATS:
            raise ArgumentError(f"--skip keeps modules from being quantized, and {self.to} quantizes none")
        if self.group_size is None:
            return
        layout = FORMATS.get(self.to)
        if not layout or (self.to not in GROUPED and (1, self.group_size) != layout.blocks):
            raise ArgumentError(
                f"the group size {self.group_size} does not fit {self.to}; only {', '.join(GROUPED)} take one"
            )
        if not is_size(self.group_size):
            raise ArgumentError(f"the group size is {show(self.group_size)}; expected a positive integer")
