import pathlib
import random

import fixtures
import testtools

from nova_priority import cpus
from nova_priority import inventory
from nova_priority import lent_flavor
from nova_priority import priority
from nova_priority import stats
from nova_priority.host import promise

KEY = 'resources:CUSTOM_LOW_PRIORITY_VCPU'
GOOD = {'resources:VCPU': '0', KEY: '8'}


class FlavorTest(testtools.TestCase):
    def test_flavors_that_nova_reads_as_meant(self):
        for specs in (
            lent_flavor.extra_specs(8),
            {'resources:VCPU': ' 0', KEY: '08 ', 'resources1:VGPU': '1'},
        ):
            self.assertTrue(lent_flavor.is_lent(specs))
            lent_flavor.validate('low', 8, specs, has_numa=False)

    def test_other_flavors_are_left_alone(self):
        specs = {'resources:VCPU': '0', f'{KEY}_X': '1', 'trait:X': KEY}
        self.assertFalse(lent_flavor.is_lent(specs))
        lent_flavor.validate(None, 8, specs, has_numa=True)

    def test_each_refusal_names_the_fix(self):
        for name, specs, fix in (
            (None, GOOD, 'Set hw:cpu_priority=low'),
            ('high', GOOD, 'Set hw:cpu_priority=low'),
            *(
                ('low', {**GOOD, KEY: amount}, f'Set {KEY}=8')
                for amount in ('0', '7', '9', '8.0', '', 'eight')
            ),
            ('low', {KEY: '8'}, 'Set resources:VCPU=0'),
            ('low', {**GOOD, 'resources:VCPU': '8'}, 'Set resources:VCPU=0'),
            ('low', {**GOOD, 'resources2:VCPU': '1'}, 'Remove resources2'),
            *(
                ('low', {'resources:VCPU': '0', key: '8'}, f'it as {KEY}')
                for key in (
                    KEY.replace(':', '1:'),
                    KEY.replace(':', '_lent:'),
                    KEY.replace(':', ': '),
                    KEY.lower(),
                )
            ),
        ):
            error = self.assertRaises(
                priority.InvalidPriority,
                *(lent_flavor.validate, name, 8, specs, False),
            )
            self.assertIn(fix, str(error))


class InventoryTest(testtools.TestCase):
    def test_offer_falls_at_once_and_rises_hourly(self):
        offer, seen = inventory.Offer(), []
        for now, wanted in (0, 0), (1, 9), (2, 4), (3600, 12), (3601, 10):
            offer = offer.toward(wanted, now)
            seen.append(offer.cpus)
        self.assertEqual([0, 9, 4, 4, 10], seen)

    def test_pinned_vms_outside_the_forecast_count_as_busy(self):
        self.assertEqual(
            [7, 7, 5, 0],
            [inventory.expected_idle(7, 4, used) for used in (0, 4, 6, 12)],
        )

    def test_covering_holds_what_is_sold_and_sells_no_more(self):
        chance = random.Random(1)
        for _ in range(2000):
            total = chance.randint(1, 100)
            wanted = inventory.Inventory(
                total,
                chance.randint(0, total),
                chance.choice([0.29, 0.7, 1.0, 1.1, 2.0, 8.0]),
                chance.randint(1, 20),
            )
            sold = [chance.randint(1, 32) for _ in range(chance.randint(1, 6))]
            for each, offered in (wanted, wanted.capacity), (None, 0):
                got = inventory.covering(each, sold)
                # This is how Placement works a capacity out.
                room = (got.total - got.reserved) * got.allocation_ratio
                self.assertEqual(max(offered, sum(sold)), int(room))
                self.assertGreaterEqual(got.max_unit, max(sold))

    def test_ratio_that_the_database_has_rounded_is_no_change(self):
        wanted = inventory.Inventory(12, 0, 4 / 3, 14)
        self.assertTrue(
            wanted.matches(wanted._replace(allocation_ratio=1.33333))
        )
        self.assertFalse(wanted.matches(wanted._replace(allocation_ratio=1.3)))
        self.assertFalse(wanted.matches(wanted._replace(reserved=1)))

    def test_room_needs_unsold_vcpus_and_enough_cpus(self):
        host = cpus.HostCPUs(cpus.parse('12-13'), lent=cpus.parse('0-11'))
        for sales, largest in ((24, 4), 14), ((24, 20), 4), ((2, 9), 0):
            found = {**stats.dump(host), **stats.dump_sales(*sales)}
            self.assertEqual(
                largest, sum(stats.has_room(found, n) for n in range(1, 30))
            )
        self.assertFalse(stats.has_room(stats.dump(host), 1))
        self.assertFalse(stats.has_room({}, 1))


class PromiseTest(testtools.TestCase):
    def test_only_a_whole_and_recent_file_is_a_forecast(self):
        root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.assertIsNone(promise.read(root))
        clock = self.useFixture(
            fixtures.MockPatchObject(promise, 'time')
        ).mock.monotonic
        clock.return_value = 5000
        made = promise.Promise(12, 7, 4)
        promise.write(made, root)
        for now, wanted in (4999, None), (6201, None), (6200, made):
            clock.return_value = now
            self.assertEqual(wanted, promise.read(root))

        file = root / promise.FILE
        good = file.read_text()
        for text in (
            *('', '[]', '{}', good[:-1]),
            *(good.replace(': 7', f': {bad}') for bad in ('-1', '"7"', '7.5')),
            good.replace('"format": 1', '"format": 2'),
        ):
            file.write_text(text)
            self.assertIsNone(promise.read(root), text)
