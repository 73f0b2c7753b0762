"""What a suite is given, and the order in which it takes its samples.

A suite is a module of this package that ``__main__.SUITES`` names, with::

    def run(options: suite.Options) -> Iterable[report.Table]
"""

import pathlib
import random
import sys
from typing import (
    Callable,
    Dict,
    List,
    NamedTuple,
    Optional,
    Sequence,
    TypeVar,
)

from tools.cloud import machine

Case = TypeVar('Case')
Sample = TypeVar('Sample')


class Options(NamedTuple):
    #: How often each case is measured. None leaves it to the suite.
    rounds: Optional[int]
    #: The length of one sample. None leaves it to the suite.
    seconds: Optional[float]
    seed: int
    #: An existing folder for charts and raw samples.
    output: pathlib.Path
    #: Seconds to spend in all on waiting for a busy machine to calm down.
    patience: float = 0
    #: The folder that holds ``traces.MONTHS``.
    traces: Optional[pathlib.Path] = None


def require(*programs: str) -> None:
    """Exit with the reason if guests, or these programs, cannot run here."""
    obstacle = machine.obstacle(programs)
    if obstacle:
        raise SystemExit(f'Cannot run this suite: {obstacle}')


def interleave(
    cases: Sequence[Case],
    measure: Callable[[Case, int], Sample],
    rounds: int,
    seed: int,
) -> Dict[Case, List[Sample]]:
    """Measure each case once a round, in a new order each round.

    A slow minute of the machine then hits all cases alike, and none always
    follows the same other.

    :param measure: takes a case and the round's number.
    :returns: the samples of each case, in the order of the rounds.
    """
    shuffler = random.Random(seed)
    samples: Dict[Case, List[Sample]] = {case: [] for case in cases}
    for number in range(rounds):
        print(f'round {number + 1} of {rounds}', file=sys.stderr, flush=True)
        for case in shuffler.sample(list(cases), len(cases)):
            samples[case].append(measure(case, number))
    return samples
