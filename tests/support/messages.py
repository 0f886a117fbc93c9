"""Messages for an agent under `wrap_agent_for_testing`."""

from guildry import AgentTag, Message

TESTER = AgentTag(id="tester", name="Tester")


def deliver(agent, payload, topic="default_topic", **fields):
    message = Message(sender=TESTER, topics=topic, payload=payload, **fields)
    agent._on_message(message)
    return message


def payloads(results):
    return [message.payload for message in results]
