"""The forecast of a real agent, and of a real Prometheus's export."""

import json
import math
import re
import sys
import textwrap
import time

from nova_priority.forecast import table
from tests.e2e import base
from tools.cloud import agent
from tools.cloud import guest
from tools.cloud import libvirtd
from tools.cloud import machine
from tools.cloud import prometheus
from tools.cloud import sandbox

WITH_SHORT_STEPS = """\
import sys
from nova_priority.host import series
series.STEP_SECONDS = 4
from nova_priority.cmd import agent
sys.exit(agent.main())
"""
SAMPLES = """\
import json, pathlib, time
from nova_priority.agent.forecast import worker
now = int(time.time() / 4)
found = worker.history(pathlib.Path('/')).read(range(now - 99, now))
print(json.dumps({name: max(filter(None, found[name])) for name in found}))
"""


class AgentTest(base.TestCase):
    def test_a_pinned_guest_is_recorded_and_lowers_the_promise(self):
        box = self.make_sandbox()
        daemon = libvirtd.Libvirtd(box)
        daemon.start()
        cpu, other = machine.two_cpus()
        keeper = agent.Agent(
            box, {'cpu_dedicated_set': cpu, 'cpu_shared_set': other}
        )
        keeper.start([sys.executable, '-c', WITH_SHORT_STEPS])
        until = keeper.process.wait_until

        def promised():
            done = box.run('nova-priority', 'forecast', '-f', 'json')
            found = json.loads(done.stdout)
            return found['lendable_cpus'], found['pinned_cpus']

        def samples():
            return json.loads(box.run(sys.executable, '-c', SAMPLES).stdout)

        self.assertEqual((1, 0), promised())
        vm = guest.boot(daemon, 'pinned', cpuset=str(cpu), pinned=True)
        until(lambda: promised() == (0, 1), 'the lower promise')
        until(samples, 'a sample')
        self.assertGreater(samples()[f'{vm.domain.UUIDString()}/1'], 0.01)
        vm.domain.destroy()
        until(lambda: promised() == (1, 0), 'the higher promise')
        self.assertEqual(0, keeper.metric('errors_total', resource='forecast'))


class ExportTest(base.TestCase):
    PROGRAMS = (*prometheus.PROGRAMS, 'curl', 'jq')

    def test_the_recipe_in_the_manual(self):
        box = self.make_sandbox()
        now = int(time.time())
        lines = [
            f'nova_priority_vm_cpu_seconds_total{{instance="compute1:9847",'
            f'priority="{priority}",uuid="{name}"}} '
            f'{cpus * (step + 7200)} {now + step}'
            for name, priority, cpus, steps in (
                ('web', 'high', 0.5, range(-7200, 0, 60)),
                ('db', 'high', 3, range(-3600, 0, 60)),
                ('deleted', 'high', 4, range(-7200, -3600, 60)),
                ('batch', 'low', 4, range(-7200, 0, 60)),
            )
            for step in steps
        ]
        server = prometheus.Prometheus(box)
        server.backfill(''.join(f'{line}\n' for line in lines))
        server.start()
        manual = (sandbox.REPOSITORY / 'doc/source/forecast.rst').read_text()
        recipe = re.search(r'code-block:: sh\n\n(.*?)\n\n', manual, re.S)[1]

        box.run(
            *('sh', '-ec', f'cd "$0"\n{textwrap.dedent(recipe)}'),
            box.directory,
            env={'PROMETHEUS_URL': prometheus.URL},
        )

        path = box.directory / 'compute1.csv'
        found = table.parse(path.read_bytes())
        self.assertEqual(
            {'web': 0.5, 'db': 3},
            {
                name: round(use, 2)
                for name, use in zip(found.names, found.rows[-3].use)
            },
        )
        self.assertTrue(math.isnan(found.rows[0].use[found.names.index('db')]))
