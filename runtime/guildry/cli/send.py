"""`guildry send`: inputs for a guild that is running somewhere."""

from typing import Annotated

import typer

from guildry.cli import options
from guildry.cli.batch import Batch, BatchOptions
from guildry.cli.source import Source
from guildry.cli.terminal import execute
from guildry.cli.window import Window
from guildry.connecting.target import Target
from guildry.core.message import RAW_JSON_FORMAT
from guildry.runs.client import GuildClient

_WINDOW = 2048  # a backlog that lets an autoscaler see the need


def send(
    guild: Annotated[str, typer.Argument(metavar="GUILD", help="The guild's name.")],
    namespace: options.Namespace = None,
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
    """Send inputs to a running guild, and print one JSON result for each.

    The guild is in your kubeconfig's cluster, unless --nats-url or --data-dir says otherwise.
    """

    async def main() -> int:
        wishes = BatchOptions(id_field, topic, message_format, to or (), messages, timeout, output_dir)
        source = Source(input_text or (), input_file or (), encoding, sheet)
        async with Target(guild, namespace, data_dir, nats_url).open(must_run=True) as store:
            client = await GuildClient.open(store)
            try:
                return await Batch(client, source, wishes, Window(_WINDOW)).run()
            finally:
                await client.close()

    execute(main)
