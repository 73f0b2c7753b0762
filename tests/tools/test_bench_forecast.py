import lzma
import pathlib

import fixtures
import testtools

from nova_priority.forecast import rule
from tools.bench import forecast
from tools.bench import traces

STEPS = rule.WEEK + rule.DAY


def staying(vm):
    return forecast.Stay(vm, range(STEPS))


class TracesTest(testtools.TestCase):
    def test_use_is_in_cpus_and_an_empty_field_is_zero(self):
        path = pathlib.Path(self.useFixture(fixtures.TempDir()).path, 'x.xz')
        path.write_bytes(lzma.compress(b'2,8\n90,500\n,1000\n'))
        vms = traces.load(path)
        self.assertEqual([('0', 2, [0.18, 0]), ('1', 8, [4, 8])], vms)
        self.assertEqual(vms[1:], traces.busy(vms))

    def test_hosts_hold_whole_vms_and_the_last_is_left_out(self):
        vms = [traces.VM(str(number), 32, []) for number in range(5)]
        hosts = list(traces.hosts(vms, seed=1))
        self.assertEqual([2, 2], [len(host) for host in hosts])
        self.assertNotEqual(hosts, list(traces.hosts(vms, seed=2)))


class ScoreTest(testtools.TestCase):
    def test_no_rule_but_hindsight_sees_the_future(self):
        use = [8.0] * rule.WEEK + [48.0] * 72 + [8.0] * 216
        self.assertEqual(
            {
                'nova-priority': (90, 25),
                "Koordinator's rule": (50, 25),
                "The last week's peak": (90, 25),
                'Hindsight': (40, 0),
            },
            forecast.score([[staying(traces.VM('a', 80, use))]]),
        )

    def test_a_newcomer_brings_no_history_and_a_leaver_takes_its_own(self):
        old = traces.VM('old', 40, [8.0] * STEPS)
        new = traces.VM('new', 40, [16.0] * STEPS)
        scores = forecast.score(
            [
                [
                    forecast.Stay(old, range(rule.WEEK)),
                    forecast.Stay(new, range(rule.WEEK, STEPS)),
                ]
            ]
        )
        self.assertEqual((50, 0), scores['nova-priority'])
        self.assertEqual((90, 100), scores["The last week's peak"])

    def test_churn_never_overfills_a_host(self):
        vms = [traces.VM(str(n), 2 ** (n % 4), [0] * STEPS) for n in range(99)]
        hosts = forecast.with_churn(vms, seed=1)
        self.assertTrue(any(s.steps.start for host in hosts for s in host))
        for host in hosts:
            for step in range(rule.WEEK, STEPS):
                held = sum(vm.cpus for vm, steps in host if step in steps)
                self.assertIn(held, range(73, 81))
