"""Who sends to whom in a guild."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from guildry.spec import AgentSpec, GuildSpec
from guildry.spec.topics import INBOX_PREFIX, matches

# No agent's id can hold a colon.
INPUT, OUTPUT = ":input", ":output"


class Edge(NamedTuple):
    source: str
    target: str
    topic: str


def edges_of(spec: GuildSpec, also_sent: Iterable[tuple[str, str]] = ()) -> list[Edge]:
    sent = [
        (INPUT, spec.entry),
        *((agent.id, topic) for agent in spec.agents for topic in _topics(spec, agent)),
    ]
    sources = {INPUT, *(agent.id for agent in spec.agents)}
    edges = []
    for source, topic in dict.fromkeys([*sent, *sorted(each for each in also_sent if each[0] in sources)]):
        targets = [agent.id for agent in spec.agents if _hears(agent, topic)]
        if (source, topic) not in sent:
            targets = [target for target in targets if target != source]  # a reply skips its sender
        if source != INPUT and any(matches(pattern, topic) for pattern in spec.exit or ()):
            targets.append(OUTPUT)
        edges += [Edge(source, target, topic) for target in targets]
    return edges


def _topics(spec: GuildSpec, agent: AgentSpec) -> Iterator[str]:
    yield from agent.publish
    for rule in spec.routes.steps:
        if rule.is_for(agent) and rule.destination and (topics := rule.destination.topics):
            yield from [topics] if isinstance(topics, str) else topics
    yield from (
        INBOX_PREFIX + each.id
        for each in spec.agents
        for tool in agent.tools
        if tool.agent and tool.agent in (each.id, each.name)
    )
    if agent.guardrail and agent.guardrail.on_max_cycles:
        yield agent.guardrail.on_max_cycles.publish


def _hears(agent: AgentSpec, topic: str) -> bool:
    return topic == INBOX_PREFIX + agent.id or any(matches(pattern, topic) for pattern in agent.topics_heard)


def mermaid(spec: GuildSpec) -> str:
    nodes = {INPUT: "input", OUTPUT: "output", **{agent.id: f"a{n}" for n, agent in enumerate(spec.agents)}}
    edges = edges_of(spec)
    lines = ["flowchart LR", '  input(["input"])']
    for agent in spec.agents:
        opening, closing = ("{{", "}}") if agent.aggregate else ("[", "]")
        lines.append(f"  {nodes[agent.id]}{opening}{_label(agent.name)}{closing}")
    if any(edge.target == OUTPUT for edge in edges):
        lines.append('  output(["output"])')
    lines += [f"  {nodes[edge.source]} -->|{_label(edge.topic)}| {nodes[edge.target]}" for edge in edges]
    return "\n".join(lines)


def _label(text: str) -> str:
    """Mermaid reads HTML and Markdown in a label, so all but plain characters become entities."""
    return '"' + "".join(c if c.isalnum() or c in " ._-" else f"#{ord(c)};" for c in text) + '"'
