"""``check --fleet``, with real Nova.

One process holds all the hosts, so what each sees of its cgroups is given.
"""

import datetime

from nova import objects
from oslo_utils import timeutils

import nova_priority
from nova_priority import stats
from tests import command
from tests.functional import base

VERSION = nova_priority.__version__


class TestFleet(base.CloudTestCase):
    def setUp(self):
        super().setUp()
        self.patch_return('nova_priority.manage.startup.start_nova', None)
        # A slow test must not see a heartbeat run out.
        self.flags(service_down_time=86400)
        self.sees = self.patch_return(
            'nova_priority.host.sighting.low_partition', 'idle'
        )

    def fleet(self, code):
        result = command.run('check', '--fleet', '-f', 'json')
        self.assertEqual(code, result.code, result)
        columns = 'version', 'mixing', 'protection', 'result'
        return {
            row['host']: tuple(row[name] for name in columns)
            for row in result.json
        }

    def test_each_protection_with_and_without_mixing(self):
        self.assertEqual(
            {None: (None, None, 'unknown', 'unknown')}, self.fleet(1)
        )
        self.start_host('a')
        self.start_host('b', mix=False)
        for seen, code, mixing, not_mixing in [
            ('idle', 0, 'success', 'success'),
            ('qos_level', 0, 'success', 'success'),
            ('weight', 1, 'warning', 'warning'),
            ('relief', 1, 'warning', 'warning'),
            ('unused', 1, 'unknown', 'unknown'),
            ('unknown', 1, 'unknown', 'unknown'),
            ('of a later release', 1, 'unknown', 'unknown'),
            ('none', 2, 'failure', 'warning'),
        ]:
            self.sees.return_value = seen
            self.update_resources('a')
            self.update_resources('b')
            self.assertEqual(
                {
                    'a': (VERSION, True, seen, mixing),
                    'b': (VERSION, False, seen, not_mixing),
                },
                self.fleet(code),
            )
        table = command.run('check', '--fleet').out
        self.assertRegex(table, r'\| a .* True .* none .* failure .* Its low')

    def test_a_failed_read_is_unknown_and_nova_still_reports(self):
        self.start_host()
        self.sees.side_effect = PermissionError()
        self.update_resources('a')
        self.assertEqual(
            {'a': (VERSION, True, 'unknown', 'unknown')}, self.fleet(1)
        )

    def test_first_release_then_stock_then_ironic(self):
        self.start_host()
        node = self.node('a')
        first = stats.dump(stats.load(node.stats))
        node.stats = first
        node.save()
        self.assertEqual(
            {'a': ('1.0.0', True, 'unknown', 'unknown')}, self.fleet(1)
        )

        self.restart_host()
        self.assertEqual('success', self.fleet(0)['a'][-1])
        self.make_host_stock('a')
        self.assertEqual(
            [], [key for key in self.node('a').stats if 'priority' in key]
        )
        self.assertEqual(
            {'a': ('stock', False, 'none', 'warning')}, self.fleet(1)
        )

        node = self.node('a')
        node.hypervisor_type = 'ironic'
        node.save()
        self.assertEqual([None], list(self.fleet(1)))

    def test_disabled_down_and_stale(self):
        unknown = {'a': (None, None, 'unknown', 'unknown')}
        self.start_host()
        service = objects.Service.get_by_compute_host(self.context, 'a')
        service.disabled = True
        service.save()
        self.assertEqual('success', self.fleet(0)['a'][-1])
        service.forced_down = True
        service.save()
        self.assertEqual(unknown, self.fleet(1))
        service.forced_down = False
        service.save()

        self.set_clock(timeutils.utcnow() + datetime.timedelta(minutes=21))
        self.assertEqual(unknown, self.fleet(1))
        self.update_resources('a')
        self.assertEqual('success', self.fleet(0)['a'][-1])

    def set_clock(self, now):
        timeutils.set_time_override(now)
        self.addCleanup(timeutils.clear_time_override)

    def test_a_quiet_host_writes_once_in_ten_minutes(self):
        self.set_clock(datetime.datetime(2030, 1, 1, 0, 50))
        self.start_host()
        timeutils.advance_time_seconds(600)
        # After its first write, Nova sees the node mapped and writes again.
        self.update_resources('a')
        self.update_resources('a')
        saved = set()
        for _ in range(12):
            timeutils.advance_time_seconds(60)
            self.update_resources('a')
            saved.add(self.node('a').updated_at.minute)
        self.assertEqual({0, 10}, saved)

    def test_one_host_options_are_refused(self):
        for option in ('--probe', '--role=compute'):
            result = command.run('check', '--fleet', option)
            self.assertEqual(2, result.code)
            self.assertIn('do not go with --fleet', result.err)
