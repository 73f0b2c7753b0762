import math
import random

import testtools

from nova_priority.forecast import rule

DAY, WEEK, WINDOW = rule.DAY, rule.WEEK, rule.WINDOW
HOUR = DAY // 24


def vm(cpus, base, *spans, steps=WINDOW):
    """Each span is the age at which it begins, its length and its use."""
    use = [base] * steps
    for age, length, value in spans:
        use[steps - age : steps - age + length] = [value] * length
    return rule.VM(cpus, use)


def lendable(*vms, cpus=20):
    return rule.forecast(cpus, dict(enumerate(vms))).lendable_cpus


def daily(hour, length, value):
    return [(day * DAY - hour * HOUR, length, value) for day in range(1, 15)]


class RuleTest(testtools.TestCase):
    def test_an_empty_host_lends_everything(self):
        self.assertEqual((20, ()), rule.forecast(20, {}))

    def test_steady_use_is_rounded_up_once_for_the_host(self):
        self.assertEqual(17, lendable(vm(8, 1.1), vm(8, 1.1)))
        self.assertEqual(17, lendable(*[vm(1, 0.1)] * 30))

    def test_a_short_nightly_job_is_allowed_for(self):
        self.assertEqual(12, lendable(vm(8, 1, *daily(2, 2, 8))))

    def test_jobs_that_never_meet_share_their_cpus(self):
        night = vm(8, 0, *daily(2, HOUR, 8))
        self.assertEqual(12, lendable(night, vm(8, 0, *daily(9, HOUR, 8))))
        self.assertEqual(4, lendable(night, night))

    def test_a_short_weekly_job_is_allowed_for_on_its_day(self):
        def with_job_in(steps):
            weeks = [(age - steps, 3, 8) for age in (WEEK, WINDOW)]
            return lendable(vm(8, 1, *weeks))

        self.assertEqual(
            [12, 12, 19], [with_job_in(n) for n in (0, DAY - 3, 3 * DAY)]
        )

    def test_a_rise_counts_within_a_quarter_of_an_hour(self):
        self.assertEqual(12, lendable(vm(8, 1, (3, 3, 8))))

    def test_one_spike_and_what_is_older_than_two_weeks_do_not_count(self):
        self.assertEqual(19, lendable(vm(8, 1, (2 * DAY, 1, 8))))
        old = vm(8, 1, (WINDOW + WEEK, WEEK, 8), steps=WINDOW + WEEK)
        self.assertEqual(19, lendable(old))

    def test_too_little_history_is_fully_busy(self):
        vms = {
            'enough': vm(4, 0, steps=6 * DAY),
            'young': vm(8, 0, steps=6 * DAY - 1),
            'mostly gaps': vm(2, 0, (10 * DAY, 9 * DAY, None)),
            'just booted': rule.VM(1, ()),
        }
        self.assertEqual(
            (9, ('young', 'mostly gaps', 'just booted')),
            rule.forecast(20, vms),
        )

    def test_a_vm_is_at_its_peak_in_its_own_gap(self):
        one = vm(8, 0, (3 * DAY, DAY, 6), (DAY, DAY, None))
        other = vm(8, 0, (DAY, DAY, 5))
        self.assertEqual(9, lendable(one, other))

    def test_a_gap_of_the_whole_host_does_not_thin_out_the_peaks(self):
        # With the gap read as idle, this hour would be too rare to count.
        job = (3 * DAY, HOUR, 8)
        gaps = [(age, DAY, None) for age in (DAY, WEEK, WINDOW)]
        self.assertEqual(19, lendable(vm(8, 1, job)))
        self.assertEqual(12, lendable(vm(8, 1, job, *gaps)))

    def test_a_gap_of_the_whole_host_does_not_add_up_the_peaks(self):
        gap = (DAY, DAY, None)
        vms = [vm(8, 0, *daily(hour, HOUR, 8), gap) for hour in (2, 9)]
        self.assertEqual(12, lendable(*vms))

    def test_a_vm_uses_no_more_than_its_cpus(self):
        self.assertEqual(18, lendable(vm(2, 2.7)))
        self.assertEqual(0, lendable(vm(8, 8), cpus=4))

    def test_properties_on_random_hosts(self):
        dice = random.Random(1)

        def random_vm():
            cpus = dice.randint(1, 8)
            steps = dice.randint(5 * DAY, WINDOW + DAY)
            use = [cpus * dice.random() ** 9 for _ in range(steps)]
            return rule.VM(cpus, use)

        for _ in range(15):
            first, *rest = vms = [random_vm() for _ in range(4)]
            whole = lendable(*vms, cpus=32)
            sizes = sum(each.cpus for each in vms)
            self.assertIn(whole, range(32 - sizes, 33))
            self.assertEqual(whole, lendable(*rest, first, cpus=32))
            newcomer = rule.VM(3, ())
            self.assertEqual(whole, lendable(newcomer, *vms, cpus=35))
            busier = first._replace(use=[2 * each for each in first.use])
            self.assertLessEqual(lendable(busier, *rest, cpus=32), whole)

    def test_the_promise_holds_for_the_next_day_of_a_noisy_host(self):
        dice = random.Random(2)
        uses = [
            [
                2 + math.sin(2 * math.pi * step / DAY) + dice.random()
                for step in range(WINDOW + DAY)
            ]
            for _ in range(8)
        ]
        promised = lendable(*(rule.VM(8, u[:WINDOW]) for u in uses), cpus=64)
        idle = [64 - sum(each) for each in list(zip(*uses))[WINDOW:]]
        self.assertLessEqual(sum(each < promised for each in idle), 1)
        self.assertGreater(promised, min(idle) - 2)
