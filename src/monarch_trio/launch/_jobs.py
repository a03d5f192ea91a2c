"""Submitting, finding and waiting for Slurm jobs, through Slurm's own commands."""

import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

import trio

from .._errors import logger
from .._linux import parse_cpu_list
from .._settings import Settings
from ._tether import Tether, ask

STEP_NAME = "monarch-trio-host"

_FIRST_PAUSE = 0.05
_PAUSE_GROWTH = 1.5
_ENDED = re.compile(
    "BOOT_FAIL|CANCELLED|COMPLETED|COMPLETING|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED"
    "|REVOKED|TIMEOUT"
)

# A shell holds the job, and so can cancel it after a controller that was killed, even one that was
# killed before it heard the job's id. Signals only cut its `read` short.
_HOLD = """
trap : HUP INT PIPE TERM
job=$(sbatch --parsable "$@" </dev/null) || exit
job=${job%%;*}
echo "job $job"
read _
exec scancel "$job"
"""

# The job itself only keeps its nodes, and gives them up if even that shell is gone.
_BATCH = """
idle=
while sleep {seconds}; do
    case $(squeue --steps --noheader --jobs="$SLURM_JOB_ID" --format=%j || echo {step}) in
        *{step}*) idle= ;;
        *) [ "$idle" ] && exit; idle=yes ;;
    esac
done
"""

_JOB_OPTIONS = (
    "--job-name=monarch-trio",
    "--ntasks-per-node=1",
    "--output=/dev/null",
    "--no-kill",  # a lost node is for the program to deal with
    "--no-requeue",
)


class Node(NamedTuple):
    name: str
    address: str
    gpus: int
    """Those that a step must ask for, in order to have all of the job's on the node."""


def environment() -> dict[str, str]:
    """Ours, less what describes a surrounding job or would filter the commands that we run."""
    dropped = re.compile("SLURM_(?!CONF|JWT|CLUSTERS)|SRUN_|SQUEUE_|SCANCEL_")
    return {name: value for name, value in os.environ.items() if not dropped.match(name)}


@asynccontextmanager
async def submitted_job(options: Sequence[str], settings: Settings) -> AsyncIterator[str]:
    """Yield the id of a new job, which is cancelled when the block ends."""
    await trio.lowlevel.checkpoint_if_cancelled()
    batch = _BATCH.format(seconds=settings.launch / 2, step=STEP_NAME)
    command = ["sh", "-c", _HOLD, "sh", f"--wrap={batch}", *_JOB_OPTIONS, *options]
    async with Tether("sbatch", command, settings, env=environment(), grace=settings.cleanup) as sh:
        yield (await sh.expect(r"job (\d+)"))[1]


async def _queue(selection: str, fields: str, settings: Settings) -> list[list[str]]:
    """Only the last field may have a ``|`` in it."""
    command = ["squeue", "--all", "--noheader", *selection.split(), f"--format=|{fields}"]
    lines = await ask(command, settings, environment())
    return [line[1:].split("|", fields.count("|")) for line in lines if line.startswith("|")]


async def find_job(name: str, settings: Settings) -> str:
    rows = await _queue("--me", "%A|%T|%j", settings)
    jobs = {job: called for job, state, called in rows if not _ENDED.fullmatch(state)}
    match [job for job, called in jobs.items() if called == name]:
        case [job]:
            return job
        case []:
            names = ", ".join(map(repr, sorted(set(jobs.values())))) or "none"
            raise ConnectionError(f"you have no Slurm job named {name!r}; you have {names}")
        case several:
            raise ConnectionError(f"the Slurm jobs {', '.join(several)} are all named {name!r}")


async def wait_for_nodes(job: str, settings: Settings) -> list[Node]:
    """Wait until the job runs, and log each new state. Slurm can only be polled."""
    told, pause = "", _FIRST_PAUSE
    while True:
        state, reason = await _state(job, settings)
        if state == "RUNNING":
            return await _nodes(job, settings)
        news = f"Slurm job {job} is {state}" + f" ({reason})" * (reason != "None")
        if _ENDED.fullmatch(state):
            raise ConnectionError(f"{news}, so no daemon can be started in it")
        if news != told:
            logger.warning("%s", told := news)
        await trio.sleep(pause)
        pause = min(pause * _PAUSE_GROWTH, settings.patience)


async def _state(job: str, settings: Settings) -> list[str]:
    try:
        rows = await _queue(f"--states=all --jobs={job}", "%A|%T|%r", settings)
    except ConnectionError as error:
        # A busy scheduler fails to answer now and then, which must not cost a place in the queue.
        if re.search("Socket timed out|Unable to contact", str(error)):
            return ["UNKNOWN", str(error)]
        raise
    for found, *facts in rows:  # the id of an array's last job selects the others too
        if found == job:
            return facts
    raise ConnectionError(f"Slurm has no job {job}")


async def _show(kind: str, name: str, settings: Settings) -> list[str]:
    """Return what scontrol knows, as a line for each job or node."""
    command = ["scontrol", "--all", "--details", "--oneliner", "show", kind, name]
    return await ask(command, settings, environment())


async def _nodes(job: str, settings: Settings) -> list[Node]:
    lines = await _show("job", job, settings)
    facts = next((line for line in lines if line.startswith(f"JobId={job} ")), "")
    # A step inherits a count for each node, but one for each task or for the job would not fit it.
    inherited = re.search(r" TresPerNode=\S*\bgpu\b", facts)
    nodes = []
    for names, resources in re.findall(r" Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)", facts):
        indices = re.findall(r"\bgpu\b[^,]*?\(IDX:([\d,-]+)\)", resources)
        gpus = 0 if inherited else sum(len(parse_cpu_list(each)) for each in indices)
        for line in await _show("node", names, settings):
            if found := re.match(r"NodeName=(\S+) .*?\bNodeAddr=(\S+)", line):
                nodes.append(Node(found[1], found[2], gpus))
    if not nodes:
        raise ConnectionError(f"scontrol shows no nodes, or no addresses, for Slurm job {job}")
    return nodes
