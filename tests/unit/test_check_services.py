"""What ``check`` says of Nova's services, whose processes are files here."""

import os
import time

import testtools

from nova_priority.host import service_process
from nova_priority.host import writer
from nova_priority.overrides import inspection
from tests import command
from tests.unit import test_command_check as shared

ID = '0123456789ab' + 'c' * 52
UNKNOWN = {'overrides': 'unknown', 'nova-compute': 'unknown'}
CONTROLLER = f"""\
{shared.NO_MIXING}
[api_database]
connection = sqlite://
[filter_scheduler]
enabled_filters = NUMATopologyFilter
[workarounds]
disable_fallback_pcpu_query = true
"""


class TestOwner(testtools.TestCase):
    def owner(self, path, line='0:'):
        return service_process.owner(f'{line}:{path}\n', 'nova-compute')

    def test_units(self):
        for parent, unit in [
            ('system.slice', 'nova-compute'),
            ('system.slice', 'openstack-nova-compute'),
            ('nova.slice', 'nova-compute'),
            ('system.slice/system-devstack.slice', 'devstack@n-cpu'),
            ('system.slice', 'snap.openstack-hypervisor.nova-compute'),
            ('system.slice', 'kolla-nova_compute-container'),
        ]:
            for line in '0:', '1:name=systemd':
                self.assertEqual(
                    f'{unit}.service',
                    self.owner(f'/{parent}/{unit}.service', line),
                )

    def test_containers(self):
        for path in [
            f'/system.slice/docker-{ID}.scope',
            f'/docker/{ID}',
            f'/machine.slice/libpod-{ID}.scope/container',
            f'/kubepods.slice/kubepods-pod1.slice/cri-containerd-{ID}.scope',
            f'/kubepods/burstable/pod1-2/{ID}',
        ]:
            self.assertEqual('container 0123456789ab', self.owner(path))

    def test_places_where_any_user_can_run_a_process(self):
        mine = '/user.slice/user-1000.slice'
        for path in [
            '/',
            f'{mine}/session-3.scope',
            f'{mine}/user@1000.service/app.slice/nova-compute.service',
            f'{mine}/user@1000.service/user.slice/libpod-{ID}.scope',
            f'{mine}/libpod-{ID}.scope',
            '/system.slice/cron.service',
            '/system.slice/delegated.service/nova-compute.service',
            f'/system.slice/delegated.service/docker-{ID}.scope',
            '/system.slice/system-job.slice/job@x-nova-compute.service',
            '/system.slice/nova-api.service',
        ]:
            self.assertIsNone(self.owner(path), path)

    def test_flags_are_kept_and_nothing_else_is_run(self):
        for python, argv in [
            ('/usr/bin/python3 -s', '/usr/bin/nova-compute -d'),
            ('python3.12 -sP -W ignore -Xutf8', 'nova-compute'),
            ('/usr/libexec/platform-python', 'nova-compute'),
            ('python3', 'other.py nova-compute'),
            ('python3', '-m pdb nova-compute'),
            ('python3', '-sc nova-compute'),
        ]:
            self.assertEqual(
                (tuple(python.split()), tuple(argv.split())),
                service_process.split_command(f'{python} {argv}'.split()),
            )


class TestCompute(shared.HostTestCase):
    def test_only_the_interpreter_of_the_service_counts(self):
        self.inspect.return_value = None
        found = self.assert_finds({})
        self.assertIn('nova-compute.service (process 7)', found['overrides'])

    def test_interpreter_that_lacks_the_package(self):
        self.answer = {'package': None, 'report': None}
        self.start_service(python='/usr/bin/python3 -s')
        self.assert_finds({'overrides': 'failure'}, '/usr/local')
        self.start_service(python='/venvs/nova-31/bin/python3 -W s')
        self.assert_finds({'overrides': 'failure'}, 'new virtualenv')

    def test_each_answer(self):
        for result, words, answer in [
            ('failure', 'pth', {'report': inspection.Report([])}),
            ('failure', 'moved', {'report': inspection.Report([], 'moved')}),
            ('unknown', 'no longer finds Nova', {'report': None}),
            ('warning', 'has release 1.0.0', {'version': '1.0.0'}),
        ]:
            self.answer = answer
            self.assert_finds({'overrides': result}, words)

    def test_switched_off_for_the_service_alone(self):
        self.start_service(NOVA_PRIORITY_AUTOLOAD='0')
        self.answer['report'] = inspection.Report([])
        self.assert_finds({'overrides': 'failure'}, 'AUTOLOAD')
        self.answer['report'] = inspection.Report(['patch'])
        self.assert_finds({})

    def test_process_that_is_older_than_the_package(self):
        self.answer['installed'] = time.time() + 600
        self.assert_finds(
            {'overrides': 'failure', 'nova-compute': 'failure'}, 'is older'
        )

    def test_a_forked_child_does_not_hide_its_parent(self):
        self.start_service(pid=3, age=-900, uid=0)
        self.answer['installed'] = time.time() + 600
        self.assert_finds(
            {'overrides': 'failure', 'nova-compute': 'failure'}, 'process 7'
        )

    def test_service_that_reads_another_file(self):
        other = self.host.put('etc/nova/nova-cpu.conf', '[DEFAULT]')
        self.start_service(config=other)
        self.assert_finds(
            {'nova-compute': 'failure'},
            'nova-cpu.conf, where [compute] cpu_dedicated_set is unset',
        )
        other.write_text(
            shared.GOOD.replace('12-13', '13, 12').replace('True', 'yes')
        )
        self.assert_finds({})
        other.write_text(f'{shared.GOOD}cpu_priority_mix_enable = maybe')
        self.assert_finds({'nova-compute': 'unknown'}, 'maybe')
        other.unlink()
        self.assert_finds({'nova-compute': 'unknown'}, 'nova-cpu.conf')

    def test_file_that_changed_after_the_start(self):
        folder = self.host.put(f'{shared.NOVA_CONF}.d/mix.conf').parent
        later = time.time() + 600
        os.utime(str(folder / 'mix.conf'), (later, later))
        self.assert_finds({})
        result = self.run_command('--config-dir', folder, 'check', '-f=json')
        self.assertEqual(1, result.code)
        self.assertIn('mix.conf changed after', result.out)

    def test_file_that_was_put_back_with_its_old_time(self):
        path = self.host.put(shared.NOVA_CONF, shared.GOOD)
        os.utime(str(path), (0, 0))
        for cgroup in '/system.slice/nova-compute.service', f'/docker/{ID}':
            self.start_service(cgroup=cgroup, age=600)
            result = command.run('--config-file', path, 'check', '-f=json')
            self.assertEqual(1, result.code)
            self.assertIn('nova.conf changed after', result.out)

    def test_file_that_only_the_service_reads_has_changed(self):
        other = self.host.put('more/cpu.conf', shared.GOOD)
        later = time.time() + 600
        os.utime(str(other), (later, later))
        usual = self.root / shared.NOVA_CONF
        for config in other, f'{usual} --config-dir {other.parent}':
            self.start_service(config=config)
            self.assert_finds({'nova-compute': 'unknown'}, 'cpu.conf changed')
        # A container copies its files as it starts.
        self.start_service(config=other, cgroup=f'/docker/{ID}')
        self.assert_finds({})

    def test_copy_that_may_have_been_removed_under_the_process(self):
        self.answer['ahead'] = {'/usr/local/lib/x-packages': time.time()}
        self.assert_finds({})
        self.answer['ahead'] = {'/usr/local/lib/x-packages': time.time() + 600}
        self.assert_finds({'overrides': 'unknown'}, '/usr/local/lib/x-pack')

    def test_strangers_and_root_are_never_run(self):
        self.start_service(cgroup='/user.slice/user-1.slice/session-1.scope')
        self.assert_finds(UNKNOWN, 'Any user')
        self.start_service(uid=0)
        self.assert_finds(UNKNOWN, 'runs as root')
        self.take.assert_not_called()

    def test_a_stranger_does_not_hide_the_service(self):
        self.start_service(pid=2, cgroup='/', age=100)
        self.assert_finds({})
        self.assertEqual({7}, {c[0][0].pid for c in self.take.call_args_list})

    def test_ironic_beside_it_is_left_out(self):
        driver = '[DEFAULT]\ncompute_driver = ironic.IronicDriver'
        self.start_service(
            pid=8,
            cgroup=f'/docker/{ID}',
            config=self.host.put('ironic.conf', driver),
        )
        self.assert_finds({})

    def test_interpreter_that_cannot_be_run(self):
        self.take.side_effect = writer.HostError('No such file')
        self.assert_finds(UNKNOWN, 'No such file')

    def test_not_running_and_why(self):
        self.host.put('proc/7/cmdline', 'less\0nova-compute\0')
        self.assert_finds(UNKNOWN, 'No running nova-compute')
        self.inspect.return_value = inspection.Report(['patch'], 'it moved')
        self.assert_finds({**UNKNOWN, 'overrides': 'failure'}, 'it moved')

    def test_an_error_is_unknown_with_the_exit_code_of_a_failure(self):
        self.take.side_effect = PermissionError('denied')
        result = self.run_command('check', '-f', 'json')
        self.assertEqual(2, result.code)
        self.assertEqual(
            {'success', 'unknown'}, {row['result'] for row in result.json}
        )


class TestController(shared.HostTestCase):
    def test_services_that_were_not_seen(self):
        unseen = {'nova-api': 'unknown', 'nova-scheduler': 'unknown'}
        self.assert_finds(unseen, 'web server', CONTROLLER)
        for report, result in [
            (None, 'unknown'),
            (inspection.Report([]), 'failure'),
        ]:
            self.inspect.return_value = report
            self.assert_finds({**unseen, 'overrides': result}, '', CONTROLLER)

    def test_stock_services(self):
        self.start_service('nova-api', pid=8)
        self.start_service('nova-scheduler', pid=9)
        self.answer = {'package': None, 'report': None}
        self.assert_finds(
            {'nova-api': 'failure', 'nova-scheduler': 'warning'},
            'runs stock Nova',
            CONTROLLER,
        )
