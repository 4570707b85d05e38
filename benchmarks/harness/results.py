"""What a measurement gives, and whether it meets its targets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CEILING = "ceiling"
XLA = "XLA"
SGLANG = "SGLang"
CUDNN = "cuDNN"
FLASH_2, FLASH_3 = "FlashAttention-2", "FlashAttention-3"
FLASH_MLA = "FlashMLA"
DEEP_GEMM = "DeepGEMM + SGLang"
COMPETITORS = (XLA, SGLANG, CUDNN, FLASH_2, FLASH_3, FLASH_MLA, DEEP_GEMM)
"""The rivals that a user could run in jaxkv's place; the others are yardsticks."""

LEVEL = 0.98
"""Speeds within 2%, about the spread between runs, count as level."""


class Target(NamedTuple):
    """jaxkv must reach `speed` times the speed of the rival of that name."""

    rival: str
    speed: float
    text: str


def as_fast(rival: str, factor: float) -> Target:
    """At least `factor` times the rival's speed."""
    text = f"{factor:.0%} of {rival}" if rival == CEILING else f"{factor:g}x {rival}"
    return Target(rival, factor, f"level with {rival}" if factor == LEVEL else text)


def within(rival: str, factor: float = 1) -> Target:
    """At most `factor` times the rival's time."""
    return Target(rival, 1 / factor, f"time <= {f'{factor:g}x ' * (factor != 1)}{rival}")


@dataclass(frozen=True)
class Result:
    """One measurement. All times are seconds per call.

    Attributes:
        seconds: jaxkv's time.
        correct: Whether the timed program's result passed its check.
        nbytes: Bytes read plus written on the device, or moved over the host link.
        rivals: Times of the same work by name: `CEILING`, `XLA`, `SGLANG`, or any other yardstick
            ("cuDNN", "step alone", "8 us"). None stands for one that cannot be measured here.
        targets: The speeds to reach, each against one of `rivals`.
        tokens: Generated in that time, for a rate in place of the bandwidth.
        slow_path: Whether the call gave a `SlowPathWarning`.
    """

    seconds: float
    correct: bool
    nbytes: int | None = None
    rivals: Mapping[str, float | None] = field(default_factory=dict)
    targets: Sequence[Target] = ()
    tokens: int | None = None
    slow_path: bool = False

    @property
    def rate(self) -> str:
        if self.tokens:
            return f"{self.tokens / self.seconds:,.0f} tokens/s"
        return bandwidth(self.nbytes, self.seconds) if self.nbytes else ""

    def speed(self, rival: str) -> float | None:
        """jaxkv's speed as a multiple of the rival's."""
        theirs = self.rivals.get(rival)
        return None if theirs is None else theirs / self.seconds

    def meets(self, target: Target) -> bool | None:
        """None if the target's rival was not measured."""
        speed = self.speed(target.rival)
        return None if speed is None else speed >= target.speed

    def to_json(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "correct": bool(self.correct),
            "nbytes": self.nbytes,
            "rivals": dict(self.rivals),
            "targets": [target._asdict() for target in self.targets],
            "tokens": self.tokens,
            "slow_path": self.slow_path,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Result":
        return cls(**{**fields, "targets": [Target(**target) for target in fields["targets"]]})

    def __str__(self) -> str:
        parts = [duration(self.seconds)]
        if self.rate:
            parts.append(self.rate)
        for name, theirs in self.rivals.items():
            if theirs is not None:
                parts.append(f"{name} {duration(theirs)} ({theirs / self.seconds:.3f}x)")
        parts += [f"{_VERDICTS[self.meets(target)]}: {target.text}" for target in self.targets]
        parts += ["SlowPathWarning"] * self.slow_path
        return " | ".join(parts if self.correct else ["WRONG RESULT", *parts])


_VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


class Row(NamedTuple):
    """A line of the table: the work's name, and the function that measures it."""

    work: str
    measure: Callable[[], Result]


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.2f} {unit}"
    return f"{seconds * 1e6:.{2 if seconds < 1e-5 else 1}f} us"


def bandwidth(nbytes: int, seconds: float) -> str:
    rate = nbytes / seconds / 1e9
    return f"{rate:.{1 if rate < 100 else 0}f} GB/s"
