"""Judges a storm from what NATS holds. It shares no code with Guildry: only the stored formats."""

import base64
import json
import operator
import zlib
from collections import Counter, defaultdict
from functools import reduce
from itertools import pairwise

import nats
from nats.js.api import AckPolicy, ConsumerConfig

_GUILD = "default_storm"


async def verify(urls, inputs, results, trimmed=False):
    """`inputs` and `results` are by run id: what the client sent, and the first ending that it saw.
    Returns the broken promises, each as `kind: detail`."""
    client = await nats.connect(urls)
    try:
        messages = await _read(client, f"guildry_{_GUILD}")
        states = await _read(client, f"KV_guildry-state_{_GUILD}")
        records = await _read(client, f"KV_guildry-runs_{_GUILD}")
    finally:
        await client.close()
    endings = _packed_endings(records) | {
        subject[3]: body for subject, body in records if subject[2] == "outcome"
    }
    problems = [*_check_endings(inputs, results, endings), *_check_states(inputs, endings, states)]
    problems += [*_check_guild_state(inputs, endings, states)]
    problems += [
        f"left behind: {body['kind']} of run {subject[3]}: {body.get('error')}"
        for subject, body in records
        if subject[2] == "held" and body["kind"] != "deadline"
    ]
    if not trimmed:
        problems += [*_check_messages(inputs, endings, messages), *_check_order(endings, messages)]
    return problems


def _packed_endings(records):
    """From the archive's pages. Of a run's copies, the one with the highest revision stands."""
    outcomes = sorted(
        (revision, run, text)
        for subject, page in records
        if subject[2] == "page"
        for run, packed in _runs_in(page).items()
        for kind, _, revision, _, text in packed
        if kind == "outcome"
    )
    return {run: json.loads(text) for _, run, text in outcomes}


def _runs_in(page):
    if "deflated" in page:
        return json.loads(zlib.decompress(base64.b64decode(page["deflated"])))
    return page.get("runs", {})


def _check_endings(inputs, results, endings):
    for run in endings.keys() - inputs.keys():
        yield f"invented: run {run}"
    for run, sent in inputs.items():
        ending = endings.get(run, {})
        if ending.get("status") != "completed":
            yield f"lost: run {run} ended as {ending}"
            continue
        output = ending["output"]
        if ending.get("attempt", 1) != 1 or results.get(run) != output:
            yield f"two endings: run {run} gave {results.get(run)} and then {ending}"
        if output["left"] != output["right"]:
            yield f"mixed: run {run} joined {output}"
        if output["left"]["n"] != sent["n"]:
            yield f"crossed: run {run} sent {sent} and got {output}"


def _check_states(inputs, endings, states):
    stored = {(subject[3], body.get("key")): body for subject, body in states if subject[2] == "agent"}
    outputs = defaultdict(list)
    for run, sent in inputs.items():
        if output := endings.get(run, {}).get("output"):
            outputs[sent["key"]].append(output["left"])
    for key, expected in Counter(sent["key"] for sent in inputs.values()).items():
        state = stored.get(("count", key), {}).get("state", {})
        if state.get("count") != expected:
            yield f"counter: {key} is {state.get('count')} after {expected} inputs"
        if sorted(output["count"] for output in outputs[key]) != list(range(1, expected + 1)):
            yield f"counter: the outputs of {key} don't number 1 to {expected}"
        if state.get("nonces") != reduce(operator.xor, (output["nonce"] for output in outputs[key]), 0):
            yield f"mixed: the state of {key} comes from other executions than its outputs"
    heard = sum(body["state"]["heard"] for (agent, _), body in stored.items() if agent == "tally")
    if heard != 3 * len(inputs):
        yield f"{'repeated' if heard > 3 * len(inputs) else 'lost'}: {heard} outputs of {len(inputs)} runs"
    for name, body in stored.items():
        if body.get("outboxes"):
            yield f"left behind: an outbox in {name}"


def _check_guild_state(inputs, endings, states):
    record = next((body for subject, body in states if subject[2:] == ["guild"]), {})
    outputs = [ending["output"] for ending in endings.values() if ending.get("output")]
    takers = [each for output in outputs for each in (output, output["left"]) if "ticket" in each]
    state, expected = record.get("state", {}), sum(sent["n"] % 5 == 0 for sent in inputs.values())
    if state.get("tickets") != expected:
        yield f"counter: the guild's is {state.get('tickets')} after {expected} updates"
    if sorted(each["ticket"] for each in takers) != list(range(1, expected + 1)):
        yield f"counter: the tickets don't number 1 to {expected}"
    if state.get("nonces") != reduce(operator.xor, (each["nonce"] for each in takers), 0):
        yield "mixed: the guild's state comes from other executions than the outputs"
    if record.get("outboxes"):
        yield "left behind: an outbox in the guild's state"


def _check_order(endings, messages):
    """Each key's inputs, the hot key's too, take effect in the order in which they were stored."""
    counts = defaultdict(list)
    for subject, body in messages:
        if subject[2] == "n" and subject[6] == "in" and (output := endings.get(subject[4], {}).get("output")):
            counts[body["payload"]["key"]].append(output["left"]["count"])
    for key, found in counts.items():
        if early := [(one, other) for one, other in pairwise(found) if one > other]:
            yield f"order: {key} counted {early[0][0]} before {early[0][1]}, and {len(early) - 1} more"


def _check_messages(inputs, endings, messages):
    published = defaultdict(list)
    for subject, body in messages:
        if subject[2] == "n":  # the normal lane: not an inbox or a commit's marker
            published[subject[4], subject[6]].append(body["payload"])
    for run, sent in inputs.items():
        output = endings.get(run, {}).get("output") or {}
        expected = {"in": sent, "left": output.get("left"), "right": output.get("right"), "done": output}
        for topic, payload in expected.items():
            if len(found := published[run, topic]) != 1:
                yield f"{'repeated' if found else 'lost'}: run {run} has {len(found)} messages on {topic}"
            elif found != [payload]:
                yield f"mixed: run {run} published {found[0]} on {topic} and ended with {output}"


async def _read(client, stream):
    """Each message's subject, split, and the first JSON line of its body."""
    jetstream = client.jetstream(timeout=60)
    config = ConsumerConfig(name="verifier", ack_policy=AckPolicy.NONE, num_replicas=1, inactive_threshold=60)
    pending = (await jetstream.add_consumer(stream, config)).num_pending
    subscription = await jetstream.pull_subscribe_bind("verifier", stream)
    found = []
    while pending:
        for message in await subscription.fetch(min(pending, 1000), timeout=60):
            pending = message.metadata.num_pending
            if message.data:
                found.append((message.subject.split("."), json.loads(message.data.partition(b"\n")[0])))
    return found
