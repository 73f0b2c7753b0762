"""Which low VMs flood the caches, as far as trials with a canary can tell.

A trial compares the canary's speed while a suspect runs with its speed while
that suspect is held back. The usual suspect is all low VMs together: that
costs the same for any number of VMs, and never blames them for other work.
Only if they are at fault does each have a turn.

An offender can hide behind another, which takes over its CPU. So if the turns
find nobody, all low VMs are capped. Each then has a turn at running alone.
"""

import math
from typing import FrozenSet, Iterable, Mapping, NamedTuple, Optional, Tuple

#: Stands for all low VMs but the known offenders. No process has this id.
EVERYONE = 0

#: A trial counts against a suspect who slows the canary this many times. One
#: streaming vCPU may slow it only 1.4 times.
SLOWDOWN = 1.3
# Other offenders may be at work in the first round of turns, and their
# comings and goings look like a smaller slowdown.
_SLOWDOWN_IN_A_CROWD = 1.8
# Trials move a score until it reaches a verdict. Even if chance spoke against
# an innocent VM in three trials of ten, it would convict about one in 900.
_AGAINST, _IN_FAVOUR = 1, -2
_GUILTY, _INNOCENT = 6, -3

_WATCH_SECONDS = 2.0
# A trial of capped VMs lets them flood for a moment, so these are rarer.
_CAPPED_WATCH_SECONDS = 10.0
_RETRIAL_SECONDS = 60.0


class Inquiry(NamedTuple):
    #: When each offender was last found guilty, by process id.
    offenders: Mapping[int, float] = {}
    #: Whether all low VMs are capped, as no offender can be told apart.
    caps_all: bool = False
    #: The suspect on trial, then those who await their turn.
    suspects: Tuple[int, ...] = ()
    score: int = 0
    #: When the last round of turns began, while such a round is under way or
    #: has found nobody.
    searched_at: Optional[float] = None
    #: Whether the round under way has found an offender.
    has_found: bool = False
    due: float = -math.inf

    @property
    def suspect(self) -> Optional[int]:
        return self.suspects[0] if self.suspects else None


def forget_others(inquiry: Inquiry, running: FrozenSet[int]) -> Inquiry:
    """Forget the offenders that have ended."""
    offenders = inquiry.offenders.items()
    return inquiry._replace(
        offenders={pid: when for pid, when in offenders if pid in running}
    )


def open_case(inquiry: Inquiry, now: float, spared: FrozenSet[int]) -> Inquiry:
    """Name a suspect, if none is on trial and a trial is due.

    :param spared: the VMs that no trial may hold back.
    """
    while inquiry.suspect in spared:
        rest = inquiry.suspects[1:]
        inquiry = inquiry._replace(
            suspects=rest,
            score=0,
            has_found=inquiry.has_found and bool(rest),
            # A round that left one out is no reason to cap all.
            searched_at=inquiry.searched_at if inquiry.caps_all else None,
        )
    if inquiry.suspects or now < inquiry.due:
        return inquiry
    offenders = inquiry.offenders
    triable = (pid for pid in offenders if pid not in spared)
    oldest = min(triable, key=offenders.__getitem__, default=None)
    # One trial is enough to confirm what we already believe.
    if oldest and now - offenders[oldest] >= _RETRIAL_SECONDS:
        return inquiry._replace(suspects=(oldest,), score=_GUILTY - 1)
    score = _GUILTY - 1 if inquiry.caps_all else _INNOCENT + 1
    return inquiry._replace(suspects=(EVERYONE,), score=score)


def weigh(
    inquiry: Inquiry, slowdown: float, busy: Iterable[int], now: float
) -> Inquiry:
    """Take the result of the suspect's trial.

    :param busy: the low VMs that want CPU time.
    """
    is_against = slowdown >= _bar(inquiry)
    score = inquiry.score + (_AGAINST if is_against else _IN_FAVOUR)
    if _INNOCENT < score < _GUILTY:
        return inquiry._replace(score=score)
    suspect, is_guilty = inquiry.suspects[0], score >= _GUILTY
    inquiry = inquiry._replace(suspects=inquiry.suspects[1:], score=0)
    if suspect != EVERYONE:
        inquiry = _judge_one(inquiry, suspect, is_guilty, now)
    elif is_guilty:
        inquiry = _search(inquiry, busy, now)
    else:
        inquiry = inquiry._replace(caps_all=False, searched_at=None)
    pause = _CAPPED_WATCH_SECONDS if inquiry.caps_all else _WATCH_SECONDS
    return inquiry._replace(due=now + pause)


def _bar(inquiry: Inquiry) -> float:
    if inquiry.caps_all or inquiry.suspect in (EVERYONE, *inquiry.offenders):
        return SLOWDOWN
    return _SLOWDOWN_IN_A_CROWD


def _search(inquiry: Inquiry, busy: Iterable[int], now: float) -> Inquiry:
    """Give each VM a turn, since together they are at fault."""
    searched_at = inquiry.searched_at
    if inquiry.caps_all and now - (searched_at or 0) < _RETRIAL_SECONDS:
        return inquiry
    return inquiry._replace(
        caps_all=searched_at is not None,
        suspects=tuple(pid for pid in busy if pid not in inquiry.offenders),
        searched_at=now,
    )


def _judge_one(
    inquiry: Inquiry, pid: int, is_guilty: bool, now: float
) -> Inquiry:
    offenders = dict(inquiry.offenders)
    is_retrial = offenders.pop(pid, None) is not None
    if is_guilty:
        offenders[pid] = now
    inquiry = inquiry._replace(offenders=offenders)
    if is_retrial:
        return inquiry
    has_found = inquiry.has_found or is_guilty
    if inquiry.suspects:
        return inquiry._replace(has_found=has_found)
    if has_found:
        inquiry = inquiry._replace(caps_all=False, searched_at=None)
    elif inquiry.caps_all:
        return inquiry
    # The round is over. See at once whether the others are still at fault.
    return inquiry._replace(suspects=(EVERYONE,), has_found=False)
