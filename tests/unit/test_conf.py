import pathlib
from unittest import mock

import fixtures
import testtools

from nova_priority import conf


class LoadTest(testtools.TestCase):
    def load(self, text):
        path = pathlib.Path(self.useFixture(fixtures.TempDir()).path, 'a.conf')
        path.write_bytes(text.encode('latin-1'))
        return conf.load([f'--config-file={path}'])

    def test_every_bad_file_is_an_invalid_configuration(self):
        for text, cause in [
            ('[priority]\nmetrics_address = a\0b:99', 'metrics_address'),
            ('[priority]\n\0\0cpu_waterline = 5', 'NUL'),
            ('[DEFAULT]\nconfig_dir = /a\0b', 'Cannot read'),
            ('[DEFAULT]\nconfig_dir = $config_dir', 'refers to itself'),
            ('[DEFAULT]\nconfig_dir = $unknown', 'unknown'),
            ('[priority]\n\xff', 'Cannot read'),
            ('\0' * 100, 'Cannot read'),
        ]:
            error = self.assertRaises(conf.InvalidConfig, self.load, text)
            self.assertIn(cause, str(error), text)

    def test_line_that_cannot_be_parsed_is_named_but_not_quoted(self):
        for line in ' password = hidden', "password it's-hidden", '[hidden':
            text = f'[cinder]\n{line}\n'
            error = self.assertRaises(conf.InvalidConfig, self.load, text)
            self.assertIn('a.conf:2', str(error))
            self.assertNotIn('hidden', str(error))

    def test_usual_files_and_none_from_the_home_folder(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.useFixture(fixtures.EnvironmentVariable('HOME', str(root)))
        usual = [
            root / 'etc/nova' / name
            for name in (
                'nova.conf',
                'nova-compute.conf',
                'nova.conf.d/a.conf',
            )
        ]
        for path in [root / 'nova.conf', root / 'etc/nova.conf', *usual]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f'[DEFAULT]\nhost = {path.name}')
        read = conf.load_exactly([], root=str(root))
        self.assertEqual('a.conf', read.host)
        self.assertEqual(
            list(map(str, [*usual, usual[-1].parent])), conf.files_read(read)
        )
        self.assertNotIn(str(root / 'nova.conf'), conf.load().config_file)

    def test_name_and_address_are_looked_up_at_each_load(self):
        text = '[priority]\nmetrics_address = $host $my_ip'
        for name, address in (('a', '127.0.0.1'), ('b', '127.0.0.2')):
            with mock.patch('socket.gethostname', return_value=name):
                with mock.patch(
                    'oslo_utils.netutils.get_my_ipv4', return_value=address
                ):
                    loaded = self.load(text)
            self.assertEqual(
                f'{name} {address}', loaded.priority.metrics_address
            )

    def test_comment_after_a_value_is_warned_of(self):
        loaded = self.load(
            '[DEFAULT]\nhost = a  # checked\nnot_ours = b # c\n'
            '[priority]\nlibvirt_state_dir = /run/a#b\n'
            '[api_database]\nconnection = password # secret'
        )
        ((problem, fix),) = conf.misspelt(loaded)
        self.assertIn("[DEFAULT] host is 'a  # checked'", problem)
        self.assertIn('a line of its own', fix)

    def test_misspelt_option_names_the_nearest(self):
        waterline = '[priority] cpu_waterline?'
        mixing = '[compute] cpu_priority_mix_enable?'
        for section, name, fix in [
            ('priority', 'cpu_waterlin', waterline),
            ('priority', 'CPU-Waterline', waterline),
            ('priorty', 'cpu_waterline', waterline),
            ('DEFAULT', 'cpu_waterline', waterline),
            ('priority', 'cpu_priority_mix_enable', mixing),
            ('compute', 'cpu_priority_mix_enabled', mixing),
            ('priority', 'zzz', 'Remove it'),
        ]:
            (found,) = conf.misspelt(self.load(f'[{section}]\n{name} = 1'))
            self.assertIn(f'[{section}] has no option {name!r}', found[0])
            self.assertIn(fix, found[1])

    def test_good_options_and_those_of_nova_are_not_misspelt(self):
        text = (
            '[Priority]\ncpu_waterline = 1\nweight_multiplier = 1\n'
            '[metrics]\nweight_multiplier = 1\n'
            '[compute]\ncpu_priority_mix_enable = 1\ncpu_shared_set = 1\n'
        )
        self.assertEqual([], conf.misspelt(self.load(text)))
