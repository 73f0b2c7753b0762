import pathlib

import fixtures
import testtools

from nova_priority import conf
from nova_priority import cpus
from nova_priority.conf import compute
from nova_priority.conf import inventory
from tests import command


def plan(line):
    return command.run('plan', *line.split())


class TestPlan(testtools.TestCase):
    def test_worked_example(self):
        for target in ('--overcommit 2', '--dedicated 12'):
            result = plan(f'--cpus 14 --allocation-ratio 8 {target} -f json')
            self.assertEqual((0, ''), (result.code, result.err))
            wanted = {
                'dedicated': 12,
                'shared': 2,
                'high_vcpus': 12,
                'low_vcpus': 16,
                'overcommit': 2,
                'largest_low_flavor': 2,
                'exact': True,
            }
            self.assertEqual(wanted, {k: result.json[k] for k in wanted})

    def test_selling_is_in_the_lines_only_when_asked_for(self):
        path = pathlib.Path(self.useFixture(fixtures.TempDir()).path) / 'conf'
        for flag, options, gain in (
            ('', ('off', 1), (12, 12)),
            ('--low-allocation-ratio 2', ('fixed', 2), (24, 14)),
        ):
            line = f'--cpus 14 --allocation-ratio 8 --dedicated 12 {flag}'
            got = plan(f'{line} -f json').json
            self.assertEqual(
                gain, (got['gained_vcpus'], got['largest_lent_flavor'])
            )
            self.assertNotIn('low_inventory', got['nova_conf'])
            text = plan(line).out
            self.assertIn('resources:CUSTOM_LOW_PRIORITY_VCPU=8\n', text)
            path.write_text(text[text.index('# For nova.conf') :])
            self.assertEqual(
                options, inventory.read(conf.load([f'--config-file={path}']))
            )

    def test_high_overcommit(self):
        got = plan(
            '--cpus 14 --allocation-ratio 8 --overcommit 6 -f json'
        ).json
        self.assertEqual((4, 10), (got['dedicated'], got['shared']))

    def test_nearest_is_said_apart_from_the_json(self):
        result = plan(
            '--cpus 14 --allocation-ratio 8 --overcommit 2.4 -f json'
        )
        self.assertEqual(
            (0, 2.5, False),
            (result.code, result.json['overcommit'], result.json['exact']),
        )
        self.assertIn('nearest', result.err)

    def test_errors_are_one_line_that_names_the_cause(self):
        for line, code, words in [
            ('--cpus 14 --allocation-ratio 8 --overcommit 9', 1, '1.5 to 7.5'),
            ('--cpus 14 --allocation-ratio 8 --dedicated 14', 1, '1 to 13'),
            ('--cpus 0 --allocation-ratio 8 --dedicated 1', 1, 'Too few'),
            ('--cpus 4 --dedicated 1 --overcommit 2 --reserved-set 9', 1, '9'),
            ('--cpus 14 --overcommit 2', 2, 'exactly two'),
            ('--cpus 99999999999', 2, '--cpus'),
            ('--allocation-ratio nan', 2, '--allocation-ratio'),
            ('--low-allocation-ratio 1001', 2, 'from 0.01 to 1000'),
            ('--overcommit 1,5', 2, '--overcommit'),
            ('--reserved-set 3-1', 2, 'ends before it begins'),
        ]:
            result = plan(line)
            self.assertEqual((code, ''), (result.code, result.out), line)
            self.assertEqual(1, result.err.count('\n'), result.err)
            self.assertIn(words, result.err)

    def test_lines_for_an_assumed_topology_say_so(self):
        for form in '', '-f value -c nova_conf':
            line = f'--cpus 16 --dedicated 12 --allocation-ratio 8 {form}'
            self.assertRegex(
                plan(line).out,
                r'(?m)^# .*no SMT.*\n#.*\n#.*without --cpus.\n\[DEFAULT]',
            )

    def test_lines_for_a_host_with_smt_and_two_nodes(self):
        sysfs = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        files = {
            'cpu/online': '0-15',
            'node/node0/cpulist': '0-3,8-11',
            'node/node1/cpulist': '4-7,12-15',
            'node/node2/cpulist': '',
        }
        for cpu in range(16):
            files[f'cpu/cpu{cpu}/topology/thread_siblings_list'] = (
                f'{cpu % 8},{cpu % 8 + 8}'
            )
        for name, text in files.items():
            (sysfs / name).parent.mkdir(parents=True, exist_ok=True)
            (sysfs / name).write_text(text + '\n')
        self.useFixture(
            fixtures.MonkeyPatch('nova_priority.host.topology.SYSFS', sysfs)
        )

        result = plan('--allocation-ratio 4 --overcommit 1.86 --reserved 2')

        self.assertNotIn('assume', result.out)
        path = sysfs / 'nova.conf'
        path.write_text(result.out[result.out.index('# For nova.conf') :])
        host = compute.host_cpus(
            conf.load([f'--config-file={path}']), frozenset()
        )
        self.assertEqual('3,7,11,15', cpus.to_spec(host.shared))
        self.assertEqual('1-2,4-6,9-10,12-14', cpus.to_spec(host.lent))
