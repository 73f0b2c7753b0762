import contextlib
import math
import pathlib
import signal
import sqlite3
import subprocess
import sys

import fixtures
import testtools

from nova_priority.host import series

NOW = series.step_of(1.8e9)
DAY = series.STEPS_PER_DAY

# It writes more than SQLite's cache holds, so that the file itself changes.
KILLED_WRITER = """
import os, pathlib, signal, sys
from nova_priority.host import series
series._trim = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
series.Store(pathlib.Path(sys.argv[1]), 'test', 1, 3).add(
    {int(sys.argv[2]): {'a': 9, **{f'{n:02000}': 1 for n in range(1500)}}}
)
"""


class StoreTest(testtools.TestCase):
    def setUp(self):
        super().setUp()
        self.log = self.useFixture(fixtures.FakeLogger())
        self.root = pathlib.Path(self.useFixture(fixtures.TempDir()).path)
        self.store = series.Store(self.root, 'test', days=1, max_series=3)

    def fill(self, first, count, value=1):
        self.store.add({first + n: {'a': value} for n in range(count)})

    def read(self, first=NOW, count=1, names=None):
        return self.store.read(range(first, first + count), names)

    def connect(self):
        db = sqlite3.connect(str(self.store.path), isolation_level=None)
        return contextlib.closing(db)

    def test_a_gap_is_none_and_not_zero(self):
        self.store.add({NOW: {'a': 0, 'b': 2.5}, NOW + 1: {'a': math.nan}})
        self.store.add({NOW + 2: {'a': 0.1}})
        self.assertEqual(
            {'a': [0, None, 0.1], 'b': [2.5, None, None]}, self.read(count=3)
        )
        self.assertEqual({'b': [2.5]}, self.read(names=['b', 'c']))
        self.assertEqual({'a': [0.1]}, self.read(NOW + 2))

    def test_reading_creates_nothing(self):
        self.assertEqual({}, self.read())
        self.assertEqual([], list(self.root.iterdir()))

    def test_old_steps_go_and_the_file_stops_growing(self):
        sizes = []
        for day in range(12):
            self.fill(NOW + day * DAY, DAY)
            sizes.append(self.store.path.stat().st_size)
        self.assertEqual(
            {'a': [None] * 11 * DAY + [1] * DAY}, self.read(count=12 * DAY)
        )
        self.assertLessEqual(sizes[-1], max(sizes[:6]))

    def test_the_series_written_longest_ago_goes(self):
        self.store.add({NOW: {'a': 1, 'b': 2, 'c': 3}})
        self.store.add({NOW + 1: {'a': 1, 'b': 2, 'd': 4}})
        self.store.add({NOW + 2: {'a': 1, 'b': 2, 'e': 5, 'f': 6}})
        self.assertEqual(
            {'a': [1] * 3, 'b': [2] * 3, 'e': [None, None, 5]},
            self.read(count=3),
        )

    def test_a_series_never_inherits_the_samples_of_one_that_went(self):
        self.store.add({NOW: {'a': 1, 'b': 2, 'c': 3}})
        for number, name in enumerate('def', 1):
            self.store.add({NOW + number: {'a': 1, 'b': 2, name: 4}})
        self.assertEqual([None] * 3 + [4], self.read(count=4)['f'])

    def test_a_wrong_clock_expires_nothing(self):
        self.fill(NOW, 100)
        self.fill(NOW + 400 * DAY, 10, value=7)
        self.fill(0, 10, value=7)
        self.fill(NOW + 120, 1)
        self.assertEqual(
            {'a': [1] * 100 + [None] * 20 + [1]}, self.read(count=121)
        )

    def test_steps_from_the_future_expire_in_their_turn(self):
        self.fill(NOW + 400 * DAY, 10)
        self.fill(NOW, DAY)
        self.assertEqual({}, self.read(NOW + 400 * DAY, 10))
        self.assertEqual({'a': [1] * DAY}, self.read(count=DAY))

    def test_a_step_written_twice_keeps_the_larger_value(self):
        self.store.add({NOW: {'a': 5, 'b': 1, 'c': 3}})
        self.store.add({NOW: {'a': 1, 'b': 5}})
        self.assertEqual({'a': [5], 'b': [5], 'c': [3]}, self.read())

    def test_a_killed_writer_leaves_the_file_whole(self):
        self.fill(NOW, 1)
        size = self.store.path.stat().st_size
        code = subprocess.call(
            [sys.executable, '-c', KILLED_WRITER, str(self.root), str(NOW)]
        )
        self.assertEqual(-signal.SIGKILL, code)
        self.assertGreater(self.store.path.stat().st_size, size)
        self.assertEqual({'a': [1]}, self.read())

    def test_a_reader_sees_nothing_of_an_unfinished_write(self):
        self.fill(NOW, 1)
        with self.connect() as db:
            db.execute('BEGIN IMMEDIATE')
            db.execute('DELETE FROM steps')
            self.assertEqual({'a': [1]}, self.read())

    def test_a_locked_file_is_not_taken_for_damaged(self):
        self.patch(series, '_LOCK_WAIT_SECONDS', 0)
        self.fill(NOW, 1)
        with self.connect() as db:
            db.execute('BEGIN EXCLUSIVE')
            self.assertRaises(series.StoreError, self.fill, NOW + 1, 1)
        self.assertEqual({'a': [1, None]}, self.read(count=2))

    def test_a_later_format_is_refused_and_left_alone(self):
        self.fill(NOW, 1)
        with self.connect() as db:
            db.execute(f'PRAGMA user_version = {series.FORMAT + 1}')
        content = self.store.path.read_bytes()
        for call in (self.read, lambda: self.fill(NOW, 2)):
            error = self.assertRaises(series.StoreError, call)
            self.assertIn('from a later release', str(error))
        self.assertEqual(content, self.store.path.read_bytes())

    def test_only_the_writer_sets_a_damaged_file_aside(self):
        self.fill(NOW, DAY)
        half = self.store.path.read_bytes()[:10000]
        self.store.path.write_bytes(half)
        self.assertRaises(series.Damaged, self.read)
        self.fill(NOW, 1, value=2)
        self.assertEqual({'a': [2, None]}, self.read(count=2))
        aside = self.store.path.with_name('test.damaged1')
        self.assertEqual(half, aside.read_bytes())
        self.assertIn(str(aside), self.log.output)

    def test_a_damaged_step_is_a_gap(self):
        self.fill(NOW, 2)
        for samples in 'zeroblob(12)', "'x'":
            with self.connect() as db:
                db.execute(
                    f'UPDATE steps SET samples = {samples} WHERE step = {NOW}'
                )
            self.assertEqual({'a': [None, 1]}, self.read(count=2))
        self.assertIn('counts as a gap', self.log.output)

    def test_damaged_names_and_tables(self):
        self.store.add({NOW: {'of-a-vm': 1}})
        whole = self.store.path.read_bytes()
        for good, bad in (
            (b'of-a-vm', b'of-a-v\xff'),
            (b'checksum', b'checksux'),
            (b'TABLE steps', b'TABL\xff steps'),
        ):
            self.store.path.write_bytes(whole.replace(good, bad))
            self.assertRaises(series.Damaged, self.read)
        self.store.path.write_bytes(whole)
        with self.connect() as db:
            db.execute('DROP TABLE steps')
        self.assertRaises(series.Damaged, self.read)

    def test_damaged_files_do_not_pile_up(self):
        self.fill(NOW, 1)
        for _ in range(5):
            self.store.path.write_text('not a database' * 10)
            self.fill(NOW, 1)
        self.store.path.write_text('not a database' * 10)
        error = self.assertRaises(series.StoreError, self.fill, NOW, 1)
        self.assertIn('Check the disk', str(error))
        self.assertEqual(6, len(list(self.store.path.parent.iterdir())))

    def test_a_folder_that_cannot_be_made(self):
        (self.root / 'var').touch()
        error = self.assertRaises(series.StoreError, self.fill, NOW, 1)
        self.assertIn(str(self.store.path), str(error))
