"""Runs the forecast's process, so that no cycle waits for it."""

from concurrent import futures
import json
import pathlib
import subprocess
import threading

from nova_priority.agent import child
from nova_priority.agent.forecast import worker
from nova_priority.forecast import rule
from nova_priority.host import writer

#: The process is killed after this long. On a hung disk it may yet linger.
TIMEOUT_SECONDS = 120


def start(
    root: pathlib.Path, request: worker.Request
) -> 'futures.Future[rule.Forecast]':
    job: 'futures.Future[rule.Forecast]' = futures.Future()

    def wait() -> None:
        try:
            job.set_result(_run(root, request))
        except Exception as error:
            job.set_exception(error)

    # Even starting a program may hang, and must then not hold up our exit.
    threading.Thread(target=wait, daemon=True).start()
    return job


def _run(root: pathlib.Path, request: worker.Request) -> rule.Forecast:
    done = subprocess.run(
        **child.running(worker.__name__, str(root)),
        input=json.dumps(request),
        stdout=subprocess.PIPE,
        encoding='utf-8',
        timeout=TIMEOUT_SECONDS,
    )
    if done.returncode:
        raise writer.HostError(
            done.stdout.strip()
            or f'Its process ended with status {done.returncode}.'
        )
    lendable_cpus, new_vms = json.loads(done.stdout)
    return rule.Forecast(lendable_cpus, tuple(new_vms))
