"""A throw-away copy of the nested VM's system, which has Debian's Nova.

It does not boot, so systemctl is a fake, and a running VM is only libvirt's
file about it. tests/hosts has the real ones.
"""

import functools
import pathlib
import shutil
import subprocess

import fixtures

import nova_priority
from tools.nested import image as nested_image

CHECKOUT = pathlib.Path(__file__).resolve().parents[2]
VERSION = nova_priority.__version__
HOOK = '/etc/libvirt/hooks/qemu.d/nova-priority'
AGENT = 'nova-priority-agent.service'
STATIC_UNITS = [
    'high_prio_machine.slice',
    'low_prio_machine.slice',
    'nova-priority-weights.service',
]
PROGRAMS = ['nova-priority', 'nova-priority-agent', 'nova-priority-hook']
MIXING = """
[compute]
cpu_dedicated_set = 0
cpu_shared_set = 1
cpu_priority_mix_enable = True
"""

# Stock Nova does not have this option.
_NOVA_SCRIPT = """\
#!/usr/bin/python3 {flags}
import nova.conf
if 'cpu_priority_mix_enable' in nova.conf.CONF.compute:
    import nova_priority
    print(nova_priority.__file__)
"""
_DOMAIN = """\
<domstatus state='running' pid='1'><domain type='qemu' id='1'>
  <name>batch</name>
  <resource><partition>/low_prio_machine</partition></resource>
</domain></domstatus>
"""
_MOUNT = """\
mount -t overlay overlay -o "lowerdir=$1,upperdir=upper,workdir=work" root
mount -t proc proc root/proc
mount --bind -o ro "$2" root/mnt
shift 2
exec env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin LC_ALL=C.UTF-8 \\
    HOME=/root "$@"
"""


@functools.cache
def build(kind):
    """Run 'make deb' or 'make rpm' once, and return the packages."""
    nested_image.run('make', '--directory', CHECKOUT, kind)
    return sorted((CHECKOUT / 'dist').glob(f'*.{kind}'))


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


class System(fixtures.Fixture):
    """It has no network and no cgroups, and sees dist/ as /mnt."""

    def _setUp(self):
        self._tree = nested_image.ensure(nested_image.default_cache()).tree
        self._folder = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        for name in 'root', 'upper', 'work':
            (self._folder / name).mkdir()
        self.run(
            'mv /usr/bin/systemctl /usr/bin/systemctl.real\n'
            'mkdir -p /run/systemd/system /run/fake/active\n'
            'touch /run/fake/calls /run/fake/active/libvirtd.service'
        )
        fake = CHECKOUT / 'tests/packages/systemctl'
        self.write('/usr/bin/systemctl', fake.read_text(), '755')

    def attempt_outside(self, *command, input=''):
        """Run a program of this machine, with the system mounted at root/."""
        return subprocess.run(
            [
                *('unshare', '--mount', '--net', '--ipc', '--uts', '--pid'),
                *('--fork', '--mount-proc', 'sh', '-ec', _MOUNT, 'sh'),
                *(self._tree, CHECKOUT / 'dist', *command),
            ],
            cwd=self._folder,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def attempt(self, script, input=''):
        return self.attempt_outside(
            'chroot', 'root', 'sh', '-ec', script, input=input
        )

    def run(self, script, input=''):
        return succeeded(self.attempt(script, input))

    def write(self, path, text, mode='644'):
        self.run(f'install -D -m {mode} /proc/self/fd/0 {path}', text)

    def exists(self, path):
        return not self.attempt(f'test -e {path}').returncode

    def calls(self):
        """Return the calls to systemctl since this was last asked."""
        return self.run('cat /run/fake/calls; : >/run/fake/calls').splitlines()

    def nova_loads(self, flags=''):
        """Return the file that gives a script of Nova's the overrides."""
        self.write('/tmp/nova-script', _NOVA_SCRIPT.format(flags=flags), '755')
        return self.run('/tmp/nova-script 2>/dev/null')

    def turn_mixing_on(self):
        self.run('cat >>/etc/nova/nova.conf', MIXING)

    def start_low_vm(self):
        self.write('/run/libvirt/qemu/batch.xml', _DOMAIN)

    def install_release_1_0_0(self, virtualenv=None, options=''):
        """Follow that release's README."""
        source = self._folder / 'release.tar'
        output('git', '-C', CHECKOUT, 'archive', '-o', source, 'dc6b26d')
        shutil.unpack_archive(source, self._folder / 'upper/release')
        python, programs = 'python3', '/usr/local/bin'
        if virtualenv:
            python, programs = f'{virtualenv}/bin/python', f'{virtualenv}/bin'
            self.run(
                'python3 -m venv --system-site-packages --without-pip '
                + virtualenv
            )
        self.run(
            f'{python} -m pip install --no-index --no-deps '
            '--no-build-isolation --break-system-packages /release\n'
            'rm -r /release\n'
            f'{programs}/nova-priority {options} install\n'
            f'systemctl enable {AGENT}\n'
            f'touch /run/fake/active/{AGENT}'
        )
        self.calls()


def succeeded(done):
    if done.returncode:
        raise AssertionError(f'Status {done.returncode}:\n{done.stdout}')
    return done.stdout.strip()


def words(text):
    return ' '.join(text.split())
