"""What the probe's samples say of how a low task yields to a high one."""

import statistics
from typing import List, NamedTuple, Sequence

#: A wake-up that waits longer than this is late. Time slices are longer.
LATE_SECONDS = 0.0005
#: The share of wake-ups that the burner may make late.
MOST_LATE = 0.05
#: The share of a busy high task's CPU that the burner may take.
MOST_TAKEN = 0.05
#: With more wake-ups than this late without the burner, the CPU is too noisy.
MOST_LATE_ALONE = 0.5
#: With fewer wake-ups beside the burner than this, chance would decide.
FEWEST_WAKE_UPS = 60


class Sample(NamedTuple):
    """One sleep and wake-up, or one spell of work. Times are in seconds."""

    #: The high task was on the CPU.
    run: float
    #: It was ready to run, and waited for the CPU.
    wait: float
    #: The burner was on the CPU.
    burner: float
    #: 1 for a single wake-up after the burner had begun to spin, else 0.
    met: float
    #: How long it went on spinning after the high task had woken.
    overrun: float


class Measurement(NamedTuple):
    #: Wake-ups while the burner rests.
    alone: List[Sample]
    #: Wake-ups while it burns.
    beside: List[Sample]
    #: Spells of work while it burns.
    working: List[Sample]


class Figures(NamedTuple):
    #: The median wait of a wake-up, in seconds.
    wait_alone: float
    wait_beside: float
    #: The share of wake-ups that were late without the burner.
    late_alone: float
    #: How many wake-ups met the burner. Only those count as beside it.
    wake_ups: int
    #: The share of those that it made late.
    late_beside: float
    #: The seconds that it ran before and during those.
    burned: float
    #: Its median share of the time that the two got while both were busy.
    taken: float


def summarise(found: Measurement) -> Figures:
    met = [each for each in found.beside if each.met]
    return Figures(
        wait_alone=_median([each.wait for each in found.alone]),
        wait_beside=_median([each.wait for each in met]),
        late_alone=_late([each.wait for each in found.alone]),
        wake_ups=len(met),
        late_beside=_late([each.overrun for each in met]),
        burned=sum(each.burner for each in met),
        taken=_median(
            [
                each.burner / (each.burner + each.run)
                for each in found.working
                if each.run
            ]
        ),
    )


def _late(waits: Sequence[float]) -> float:
    return sum(wait > LATE_SECONDS for wait in waits) / max(len(waits), 1)


def _median(values: Sequence[float]) -> float:
    return statistics.median(values or [0.0])
