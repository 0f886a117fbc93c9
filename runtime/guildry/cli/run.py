"""`guildry run`: a guild on this machine, for as long as its inputs take."""

import asyncio
import contextlib
import time

from guildry.cli import options
from guildry.cli.batch import Batch, BatchOptions
from guildry.cli.manifests import read_or_refuse, refuse
from guildry.cli.source import Source
from guildry.cli.terminal import SOME_FAILED, execute, note
from guildry.cli.window import Window
from guildry.core.message import RAW_JSON_FORMAT
from guildry.core.records import DEAD, Held
from guildry.core.signals import GUARDRAIL_ERRORS
from guildry.durable.guild_store import GuildStore
from guildry.durable.members import completions
from guildry.local.supervisor import Supervisor, replicas_of
from guildry.runs.client import GuildClient
from guildry.spec import AgentSpec, GuildSpec

_LEAST_WINDOW = 256
_SYNCED_WINDOW = 512  # for quick runs, so that more of them share each sync


def run(
    files: options.GuildFiles,
    input_text: options.InputText = None,
    input_file: options.InputFile = None,
    output_dir: options.OutputDir = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    id_field: options.IdField = None,
    topic: options.Topic = None,
    message_format: options.Format = RAW_JSON_FORMAT,
    to: options.To = None,
    messages: options.Messages = False,
    timeout: options.Timeout = None,
    data_dir: options.DataDir = None,
    nats_url: options.NatsUrl = None,
) -> None:
    """Run a guild on this machine, and print one JSON result for each input.

    With --data-dir and no input, it finishes the work that is queued there. Modular agents need no input:
    without any, it waits until they have finished.
    """
    if "-" in files and "-" in (input_file or ()):
        refuse("error: standard input can hold the manifest or the inputs, not both")
    manifests = read_or_refuse(files, one_guild=True)

    async def main() -> int:
        wishes = BatchOptions(id_field, topic, message_format, to or (), messages, timeout, output_dir)
        finishing = {agent.id for agent in manifests.guild.spec.agents if _finishes(agent)}
        optional = data_dir is not None or bool(finishing)
        source = Source(input_text or (), input_file or (), encoding, sheet, optional)
        if source.is_absent and not finishing and data_dir is not None and not data_dir.exists():
            note(f"warning: no input is given, and {data_dir} is new, so no work is queued there")
        busiest = max((a.concurrency * replicas_of(a) for a in manifests.guild.spec.agents), default=0)
        window = Window(max(_LEAST_WINDOW, 2 * busiest), _SYNCED_WINDOW if data_dir or nats_url else 0)
        if manifests.guild.spec.schedules:
            note("note: `guildry run` runs no schedules; `guildry up` does")
        if manifests.guild.spec.backup:
            note("note: `guildry run` takes no scheduled backups; `guildry backup` takes one")
        began = time.time()
        async with Supervisor(manifests, data_dir=data_dir, nats_url=nats_url, is_batch=True) as guild:
            client = await GuildClient.open(guild.store)
            try:
                if source.is_absent and not await guild.watch(
                    _have_finished(guild.store, finishing, timeout)
                ):
                    note(f"the modular agents are still running after {timeout:g} s; not waiting any longer")
                    return SOME_FAILED
                status = await guild.watch(Batch(client, source, wishes, window, guild.start_position).run())
                if failed := await _failed_events(guild.store, manifests.guild.spec, began):
                    note(f"{failed} message(s) failed and became dead letters")
                    return max(status, SOME_FAILED)
                return status
            finally:
                await client.close()

    execute(main)


def _finishes(agent: AgentSpec) -> bool:
    world = agent.environment
    return agent.modules is not None or bool(world and (world.exec_duration or world.stop_on_agents_term))


async def _failed_events(store: GuildStore, guild: GuildSpec, since: float) -> int:
    """A plain event has no run to fail, so its dead letters are counted instead."""
    if guild.exit is not None:
        return 0
    tolerant = {agent.id for agent in guild.agents if agent.on_failure == "continue"}

    def counts(letter: Held) -> bool:
        if letter.since < since or letter.message.run.caller:  # a child's failure is for its caller to judge
            return False
        return letter.agent not in tolerant or bool(letter.error and letter.error.type in GUARDRAIL_ERRORS)

    return sum([counts(letter) async for letter in store.holds.list(kind=DEAD)])


async def _have_finished(store: GuildStore, agent_ids: set[str], timeout_s: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not agent_ids <= (await completions(store)).keys():
                await asyncio.sleep(0.1)
            return True
    return False
