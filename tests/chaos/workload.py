"""The guild that storms are run against. Every execution of a handler differs from every other."""

COUNT = """
import secrets

async def handle(payload, state):
    nonce = secrets.randbits(48)
    state["count"] = state.get("count", 0) + 1
    state["nonces"] = state.get("nonces", 0) ^ nonce
    return {"count": state["count"], "nonce": nonce}
"""

JOIN = """
import secrets

def handle(payload):
    return {**payload["_inputs"], "nonce": secrets.randbits(48)}
"""

# A join takes a repeated output for a straggler. This agent counts it, also where trimming hides it.
TALLY = """
async def handle(payload, state):
    state["heard"] = state.get("heard", 0) + 1
"""


def guild_spec(join_replicas, retention):
    return {
        "entry": "in",
        "exit": ["done"],
        "retention": retention,
        "agents": [
            {
                "name": "count",
                "subscribe": ["in"],
                "publish": ["left", "right"],
                "state_key": "payload.key",
                "replicas_min": 3,
                "python_script": COUNT,
            },
            {
                "name": "join",
                "subscribe": ["left", "right"],
                "aggregate": {},
                "publish": ["done"],
                "preserve_input": False,
                "replicas_min": join_replicas,
                "python_script": JOIN,
            },
            {"name": "tally", "subscribe": ["left", "right", "done"], "python_script": TALLY},
        ],
    }
