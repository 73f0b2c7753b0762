"""What the probe's samples say of how a low task yields to a high one."""

from typing import List, NamedTuple, Sequence

#: A wake-up that waits longer than this is late. Time slices are longer.
LATE_SECONDS = 0.0005
#: The share of wake-ups that may be late beside the burner.
MOST_LATE = 0.05
#: The share of a busy high task's time that the burner may take.
MOST_TAKEN = 0.05
#: With fewer wake-ups beside the burner than this, chance would decide.
FEWEST_WAKE_UPS = 60

# The burner had the CPU if it got this much of what the high task left.
_BURNER_HAD_IT = 0.75


class Sample(NamedTuple):
    """The seconds of one sleep and wake-up, or of one spell of work."""

    elapsed: float
    #: The high task was on the CPU.
    run: float
    #: It was ready to run, and waited for the CPU.
    wait: float
    #: The burner was on the CPU.
    burner: float

    @property
    def others(self) -> float:
        """How long neither task had the CPU."""
        return max(self.elapsed - self.run - self.burner, 0)


class Measurement(NamedTuple):
    #: Wake-ups while the burner rests.
    alone: List[Sample]
    #: Wake-ups while it burns.
    beside: List[Sample]
    #: Spells of work while it burns.
    working: List[Sample]


class Figures(NamedTuple):
    #: The mean wait of a wake-up, in seconds.
    wait_alone: float
    wait_beside: float
    #: The share of wake-ups that were late.
    late_alone: float
    late_beside: float
    #: How many wake-ups met the burner. Only those count as beside it.
    wake_ups: int
    #: The burner's share of the time in which the high task slept or waited.
    lent: float
    #: Its share of the time that the two got while both were busy.
    taken: float


def summarise(found: Measurement) -> Figures:
    """Work out the figures, blaming the burner only for its own part."""
    met = [
        each
        for each in found.beside
        if _share(each.burner, each.burner + each.others) >= _BURNER_HAD_IT
    ]
    return Figures(
        wait_alone=_mean([each.wait for each in found.alone]),
        wait_beside=_mean([each.wait for each in met]),
        late_alone=_mean([each.wait > LATE_SECONDS for each in found.alone]),
        late_beside=_mean(
            [each.wait - each.others > LATE_SECONDS for each in met]
        ),
        wake_ups=len(met),
        lent=_share(
            sum(each.burner for each in found.beside),
            sum(each.burner + each.others for each in found.beside),
        ),
        taken=_share(
            sum(each.burner for each in found.working),
            sum(each.burner + each.run for each in found.working),
        ),
    )


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _mean(values: Sequence[float]) -> float:
    return _share(sum(values), len(values))
