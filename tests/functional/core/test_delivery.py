"""The two delivery modes, each case in a fresh interpreter."""

import filecmp
import os
import pathlib
import re
import subprocess
import sys

import fixtures
import nova.version
import testtools

import nova_priority.autoload
from nova_priority.overrides import seams
from nova_priority.overrides import verify
from tools import patches

MAJOR = int(nova.version.version_string().split('.')[0])
RELEASE = {20: 'train', 25: 'yoga'}.get(MAJOR, 'latest')

# What each service imports as it starts, in its order.
COMPUTE = """
import nova.cmd.compute, nova.objects
nova.objects.register_all()
import nova.compute.manager, nova.virt.libvirt.driver
"""
WSGI_API = """
import nova.api.openstack.wsgi_app, nova.objects
nova.objects.register_all()
import nova.api.openstack.compute.routes
"""
if MAJOR >= 33:
    WSGI_API = f'import nova.monkey_patch as m; m.patch("threading"){WSGI_API}'

AUTOLOAD_ADDS = """
import os, sys
before = set(sys.modules)
import nova_priority.autoload
nova_priority.autoload.install()
print(*sorted(set(sys.modules) - before))
"""

API_IS_COVERED = """
import nova.compute.api, nova.policies, nova.utils

def layers(function):
    own = function.__code__.co_filename.endswith('wrapping.py')
    inner = getattr(function, '__wrapped__', None)
    return own + (layers(inner) if inner else 0)

assert layers(nova.compute.api.API._provision_instances) == 1
assert layers(nova.compute.api.API.resize) == 1
assert layers(nova.policies.list_rules) == 1
assert nova.utils.SM_SKIP_KEYS.count('cpu_priority') == 1
assert isinstance(nova.objects.Instance.priority, property)
"""
COMPUTE_IS_COVERED = f"""{API_IS_COVERED}
from nova.virt.libvirt import config, driver, migration
assert layers(driver.LibvirtDriver._get_guest_config) == 1
assert layers(driver.LibvirtDriver.init_host) == 1
assert layers(driver.LibvirtDriver.get_available_resource) == 1
assert layers(driver.LibvirtDriver._clean_shutdown) == 1
assert layers(config.LibvirtConfigGuest.format_dom) == 1
assert layers(migration.get_updated_guest_xml) == 1
import inspect
assert 'host' in inspect.getfullargspec(driver.LibvirtDriver.init_host).args
assert nova.conf.CONF.compute.cpu_priority_mix_enable is False
"""
SELLING_IS_COVERED = """
from nova.compute import resource_tracker
from nova.scheduler import host_manager
from nova.scheduler.client import report
assert layers(resource_tracker.ResourceTracker._update) == 1
assert layers(host_manager.HostManager.get_filtered_hosts) == 1
assert layers(report.SchedulerReportClient.put_allocations) == 1
"""
CANNOT_SELL = """
from nova_priority.overrides import compute_host
nova.conf.CONF.set_override('low_inventory', 'fixed', 'priority')
try:
    compute_host._make_seller(None)
except nova.exception.InvalidConfiguration as error:
    assert 'Apply the rest of the series' in str(error)
else:
    assert False
"""


class DeliveryTestCase(testtools.TestCase):
    def setUp(self):
        super().setUp()
        if not nova_priority.autoload.is_installed():
            self.skipTest('These cover both modes by themselves')

    def python(self, code, autoload='1', path='', **env):
        run = subprocess.run(
            [sys.executable, '-c', code],
            env={
                **os.environ,
                'NOVA_PRIORITY_AUTOLOAD': autoload,
                'PYTHONPATH': str(path),
                **env,
            },
            cwd='/',
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return run.returncode, run.stdout.decode()

    def assert_runs(self, code, **kwargs):
        status, output = self.python(code, **kwargs)
        self.assertEqual(0, status, output)
        return output

    def assert_stops(self, words, code, **kwargs):
        status, output = self.python(code, **kwargs)
        self.assertNotEqual(0, status, output)
        self.assertIn('SeamError', output.splitlines()[-1])
        self.assertIn(words, output.splitlines()[-1])

    def copy_nova(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        patches.copy_nova(root)
        return root


class MonkeypatchModeTest(DeliveryTestCase):
    def test_other_programs_import_three_modules_and_no_more(self):
        listing = 'import sys; print(*sys.modules)'
        loaded = set(self.assert_runs(listing).split())
        ours = {f'nova_priority{end}' for end in ('', '.autoload', '.switch')}
        self.assertEqual(
            ours,
            {name for name in loaded if name.startswith(('nova', 'oslo'))},
        )
        # -S, because other packages' .pth files would hide what ours adds.
        folder = pathlib.Path(nova_priority.__file__).parents[1]
        added = subprocess.check_output(
            [sys.executable, '-S', '-c', AUTOLOAD_ADDS], cwd=str(folder)
        )
        self.assertEqual(ours, set(added.decode().split()))

    def test_compute_under_eventlet(self):
        env = {'OS_NOVA_DISABLE_EVENTLET_PATCHING': '0'}
        ours = self.assert_runs(COMPUTE + COMPUTE_IS_COVERED, **env)
        stock = self.assert_runs(COMPUTE, autoload='0', **env)
        early = re.compile('prior to eventlet monkey patching: .*')
        self.assertEqual(early.findall(stock), early.findall(ours))

    def test_compute_under_native_threads(self):
        if MAJOR < 33:
            self.skipTest('nova-compute has native threads from 33.0.0')
        self.assert_runs(
            f'{COMPUTE}{COMPUTE_IS_COVERED}'
            'import sys; assert "eventlet" not in sys.modules',
            OS_NOVA_DISABLE_EVENTLET_PATCHING='1',
        )

    def test_wsgi_api(self):
        self.assert_runs(WSGI_API + API_IS_COVERED)

    def test_moved_seam_stops_the_service(self):
        root = self.copy_nova()
        driver = root / 'nova/virt/libvirt/driver.py'
        driver.write_bytes(
            driver.read_bytes().replace(b'_get_guest_config(', b'_build(')
        )
        self.assert_stops(
            'LibvirtDriver._get_guest_config does not exist',
            COMPUTE,
            path=root,
        )
        (root / 'nova/virt/libvirt/migration.py').unlink()
        self.assert_stops(
            'nova.virt.libvirt.migration does not exist', WSGI_API, path=root
        )


class PatchModeTest(DeliveryTestCase):
    def setUp(self):
        super().setUp()
        self.series = sorted((patches.PATCHES / RELEASE).iterdir())

    def test_series_is_current(self):
        self.assertEqual(
            patches.generate(patches.installed_root()),
            {patch.name: patch.read_text('utf-8') for patch in self.series},
            "Run 'make generate'.",
        )

    def test_git_am_takes_the_series_with_a_reason_for_each_patch(self):
        folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        root, by_patch = folder / 'git', folder / 'patch'
        stock = patches.installed_root()
        for module in seams.MODULES:
            source = verify.source_path(stock, module)
            for top in (root, by_patch):
                copy = top / source.relative_to(stock)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(source.read_bytes())

        def git(*argv):
            return subprocess.check_output(
                ['git', '-c', 'user.name=t', '-c', 'user.email=t@t', *argv],
                cwd=str(root),
                env={'PATH': os.environ['PATH']},
                stderr=subprocess.STDOUT,
            ).decode()

        git('init')
        git('add', '.')
        git('commit', '-m', 'Stock')
        git('am', *map(str, self.series))

        self.assertEqual([], verify.unpatched(root))
        for patch in self.series:
            patches.apply(patch, by_patch)
        self.assertEqual('', git(f'--work-tree={by_patch}', 'status', '-s'))
        log = ' '.join(git('log', '--format=%an: %B').split())
        for seam in seams.SEAMS:
            self.assertIn(
                f'nova-priority: {seam.summary} {seam.reason} Part of', log
            )

    def test_generator_takes_no_path_for_a_release(self):
        folder = self.useFixture(fixtures.TempDir()).path
        argv = ['patches', folder]
        with fixtures.MonkeyPatch('sys.argv', argv):
            self.assertRaises(SystemExit, patches.main)
        self.assertEqual([], os.listdir(folder))

    def test_apply_in_part_then_whole_then_reverse(self):
        root = self.copy_nova()
        of_first_release = sum(not seam.for_selling for seam in seams.SEAMS)
        for patch in self.series[: of_first_release - 1]:
            patches.apply(patch, root)
        self.assert_stops(
            'Missing: live_migration', WSGI_API, autoload='0', path=root
        )

        patches.apply(self.series[of_first_release - 1], root)
        self.assert_runs(
            COMPUTE + COMPUTE_IS_COVERED + CANNOT_SELL, autoload='0', path=root
        )

        for patch in self.series[of_first_release:-1]:
            patches.apply(patch, root)
        self.assert_stops(
            'Missing: host_manager', WSGI_API, autoload='0', path=root
        )

        patches.apply(self.series[-1], root)
        for autoload in '0', '1':
            self.assert_runs(
                COMPUTE + COMPUTE_IS_COVERED + SELLING_IS_COVERED,
                autoload=autoload,
                path=root,
            )

        for patch in reversed(self.series):
            patches.apply(patch, root, '--reverse')
        for path in root.glob('nova/**/*.py'):
            stock = patches.installed_root() / path.relative_to(root)
            self.assertTrue(filecmp.cmp(str(path), str(stock)), path)
