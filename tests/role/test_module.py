"""The Ansible role's module, on plain files. tests/hosts runs the role."""

import importlib.util
import os
import pathlib
import stat

import fixtures
import testtools

_SPEC = importlib.util.spec_from_file_location(
    'nova_priority_rollout',
    pathlib.Path(__file__).parents[2]
    / 'etc/ansible/roles/nova_priority/library/nova_priority_rollout.py',
)
rollout = importlib.util.module_from_spec(_SPEC)
_SPEC.loader.exec_module(rollout)

NAMES = ('python3-nova-priority', 'nova-priority-host')
STOCK = '[DEFAULT]\ntransport_url = rabbit://nova:secret@mq/\n'
SETS = '[compute]\ncpu_dedicated_set = 0-11\ncpu_shared_set = 12-13\n'
MIX = '[compute]\ncpu_priority_mix_enable = True\n'
SELL = '[priority]\nlow_inventory = fixed\n'


def files(version):
    return [f'{name}_{version}_all.deb' for name in NAMES]


class FakeAnsible:
    """It stands in for AnsibleModule, and for dpkg and systemctl."""

    check_mode = False
    version = None
    status = 'installed'
    atomic_move = staticmethod(os.replace)

    def run_command(self, argv):
        if not self.version:
            return 1, 'package nova-priority-host is not installed\n', ''
        rows = zip(NAMES, files(self.version))
        return 0, ''.join(f'{self.status} {n} {f}\n' for n, f in rows), ''


class ModuleTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.conf = self.root / 'nova.conf'
        self.conf.write_text(STOCK)
        self.patch(rollout, 'NOVA_CONF', self.conf)
        self.patch(rollout, 'COMPUTE_CONF', self.root / 'nova-compute.conf')
        self.patch(rollout, 'DEBIAN', self.root / 'debian_version')
        self.patch(rollout, 'DOMAINS', [self.root])
        self.ansible = FakeAnsible()

    def step(self, name, **params):
        self.ansible.params = {'state_dir': self.root, 'query': [], **params}
        return getattr(rollout.Host(self.ansible), name)()

    def begin(self, settings, version=1, offered=(1, 2)):
        return self.step(
            'begin',
            settings=settings,
            wanted=files(version),
            offered=[name for each in offered for name in files(each)],
        )

    def roll_out(self, settings, version=1):
        self.begin(settings, version)
        self.ansible.version = version
        self.step('accept')

    def roll_back(self):
        self.assertTrue(self.step('reopen')['changed'])
        plan = self.step('restore')
        if not plan['held']:
            self.step('forget')
        return plan

    def add_vm(self, name, partition='/machine', pin='0-13'):
        path = self.root / f'{name}.xml'
        path.write_text(
            f'<domstatus><domain><uuid>{name}</uuid>'
            f'<resource><partition>{partition}</partition></resource>'
            f'<cputune><vcpupin vcpu="0" cpuset="{pin}"/></cputune>'
            '</domain></domstatus>'
        )
        return path

    def option(self, section, name):
        return rollout.values(self.conf.read_text())[section, name]

    def test_round_trip_keeps_what_others_have_edited(self):
        self.roll_out(SETS + MIX)
        self.conf.write_text(self.conf.read_text().replace('secret', 'new'))
        plan = self.roll_back()
        self.assertEqual(STOCK.replace('secret', 'new'), self.conf.read_text())
        self.assertEqual(sorted(NAMES), plan['remove'])
        # The role leaves it running, since the package may refuse to go.
        self.assertFalse(plan['has_agent'])
        self.assertFalse(self.step('reopen')['changed'])

    def test_record_is_private_and_has_no_copy_of_the_file(self):
        self.roll_out(MIX)
        record = self.root / 'finished.json'
        self.assertEqual(0o600, stat.S_IMODE(record.stat().st_mode))
        self.assertNotIn('secret', record.read_text())

    def test_interrupted_runs_go_back_to_the_last_good_state(self):
        self.roll_out(SETS)
        good = self.conf.read_text()
        self.begin(SETS + MIX)
        self.assertTrue(self.begin(SETS + MIX)['changed'])
        self.begin(SETS + MIX + SELL)
        self.roll_back()
        self.assertEqual(good, self.conf.read_text())
        self.assertFalse(self.begin(SETS)['changed'])

    def test_half_installed_package_is_installed_again(self):
        self.roll_out(SETS)
        self.ansible.status = 'half-configured'
        self.assertTrue(self.begin(SETS)['install'])

    def test_upgrade_needs_the_files_to_go_back_with(self):
        self.ansible.version = 1
        error = self.assertRaises(rollout.Refused, self.begin, MIX, 2, [2])
        self.assertIn(files(1)[0], str(error))
        self.assertEqual(STOCK, self.conf.read_text())

    def test_upgrade_and_other_settings_are_undone_under_any_vm(self):
        self.roll_out(SETS + MIX + SELL)
        good = self.conf.read_text()
        self.roll_out(f'{SETS}{MIX}{SELL}cpu_waterline = 5\n', version=2)
        self.add_vm('low', '/low_prio_machine')
        self.add_vm('high', '/high_prio_machine', pin='0')
        plan = self.roll_back()
        self.assertEqual(([], []), (plan['held'], plan['remove']))
        self.assertEqual(
            files(1), list(map(os.path.basename, plan['install']))
        )
        self.assertEqual(good, self.conf.read_text())

    def test_low_vm_keeps_the_packages_but_not_mixing(self):
        self.roll_out(SETS + MIX)
        self.add_vm('batch', '/low_prio_machine')
        plan = self.roll_back()
        self.assertEqual(([], True), (plan['remove'], plan['run_agent']))
        self.assertIn('batch', plan['held'][0])
        self.assertEqual(STOCK, self.conf.read_text())

    def test_sold_cpus_stay_lent_until_the_last_low_vm_has_gone(self):
        self.roll_out(SETS + MIX + SELL)
        vm = self.add_vm('batch', '/low_prio_machine')
        for _ in range(2):
            self.assertTrue(self.roll_back()['held'])
            self.assertEqual('True', self.option(*rollout.MIXING))
            self.assertEqual('off', self.option(*rollout.SELLING))
            self.assertEqual('12-13', self.option('compute', 'cpu_shared_set'))
        vm.unlink()
        self.assertEqual([], self.roll_back()['held'])
        self.assertEqual(STOCK, self.conf.read_text())

    def test_newly_pinned_vm_keeps_the_cpu_sets(self):
        self.conf.write_text(f'{STOCK}vcpu_pin_set = 0-13\n')
        self.roll_out(f'[DEFAULT]\nvcpu_pin_set =\n{SETS}{MIX}')
        self.add_vm('db', pin='3')
        self.assertIn('(db)', self.roll_back()['held'][0])
        self.assertEqual('0-11', self.option('compute', 'cpu_dedicated_set'))
        self.assertEqual('', self.option('DEFAULT', 'vcpu_pin_set'))
        self.assertEqual('false', self.option(*rollout.MIXING))

    def test_vm_that_was_pinned_before_keeps_nothing(self):
        self.add_vm('db', pin='3')
        self.roll_out(SETS + MIX + SELL)
        self.add_vm('web')
        self.assertEqual([], self.roll_back()['held'])

    def test_mixing_in_another_file_keeps_the_packages(self):
        rollout.COMPUTE_CONF.write_text(MIX)
        self.roll_out(SETS)
        self.assertEqual([], self.roll_back()['remove'])

    def put_in_folder(self, text, folder='nova.conf.d'):
        (self.root / folder).mkdir()
        (self.root / folder / 'own.conf').write_text(text)

    def test_sale_in_a_folder_keeps_mixing_for_a_low_vm(self):
        self.put_in_folder(SELL.strip())
        rollout.DEBIAN.touch()
        self.roll_out(SETS + MIX)
        self.add_vm('batch', '/low_prio_machine')
        self.roll_back()
        self.assertEqual('True', self.option(*rollout.MIXING))

    def test_folders_override_the_files_except_on_debian(self):
        self.conf.write_text(MIX.replace('True', 'False'))
        self.put_in_folder(MIX, 'nova-compute.conf.d')
        self.roll_out(SETS)
        self.assertEqual([], self.roll_back()['remove'])
        rollout.DEBIAN.touch()
        self.assertEqual(sorted(NAMES), self.roll_back()['remove'])

    def test_settings_need_a_section_and_are_not_quoted(self):
        for settings in (
            'password = hidden',
            "{'hidden': 1}",
            MIX + rollout.END,
            '[cinder]\n  password = hidden',
            '[cinder]\npassword hidden',
            '[cinder] # Why\npassword = hidden',
        ):
            error = self.assertRaises(rollout.Refused, self.begin, settings)
            self.assertNotIn('hidden', str(error))
        self.assertEqual(STOCK, self.conf.read_text())

    def test_settings_as_people_type_them(self):
        self.roll_out(SETS)
        for settings in (
            SETS.replace('\n', '\r\n'),
            f'\ufeff{SETS}',
            f'\n{SETS}'.replace('\n', '\n  '),
        ):
            self.assertFalse(self.begin(settings)['changed'], settings)

    def test_cpu_set_of_several_lines_is_kept_whole(self):
        self.roll_out('[compute]\ncpu_dedicated_set = 0-3,\n  8-11\n')
        self.add_vm('db', pin='9')
        self.roll_back()
        self.assertIn('cpu_dedicated_set = 0-3, 8-11\n', self.conf.read_text())

    def test_damaged_block_is_left_alone(self):
        begin, end = rollout.BEGIN, rollout.END
        for text in begin, end, end + begin, (begin + end) * 2:
            self.conf.write_text(text + STOCK)
            self.assertRaises(rollout.Refused, self.begin, MIX)
            self.assertEqual(text + STOCK, self.conf.read_text())

    def test_block_is_found_after_an_editor_changed_the_line_ends(self):
        self.roll_out(SETS + MIX)
        self.conf.write_bytes(self.conf.read_bytes().replace(b'\n', b'\r\n'))
        self.assertFalse(self.begin(SETS + MIX)['changed'])
        self.conf.write_text(self.conf.read_text().replace('END.', 'END. '))
        self.assertEqual(sorted(NAMES), self.roll_back()['remove'])
        self.assertEqual(STOCK, self.conf.read_text())

    def test_link_and_odd_bytes_survive(self):
        real = self.root / 'real.conf'
        real.write_bytes(b'# caf\xe9\r\n[DEFAULT]')
        self.conf.unlink()
        self.conf.symlink_to(real)
        self.roll_out(MIX)
        self.assertTrue(self.conf.is_symlink())
        self.assertTrue(
            real.read_bytes().startswith(b'# caf\xe9\r\n[DEFAULT]\n# BEGIN')
        )
