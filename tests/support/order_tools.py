"""Tools and an approver for tests. What they do is written to the file that SHOP_LOG names."""

import json
import os
from pathlib import Path

from guildry import Decision


def done():
    log = Path(os.environ["SHOP_LOG"])
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def _note(**entry):
    with open(os.environ["SHOP_LOG"], "a") as log:
        print(json.dumps(entry), file=log)


def look_up(order: str) -> dict:
    """Find an order."""
    _note(tool="look_up", order=order)
    if order == "missing":
        raise LookupError("no such order")
    return {"order": order, "total": 120}


async def refund(customer: str, amount: float, ctx) -> str:
    """Pay money back."""
    _note(tool="refund", customer=customer, amount=amount, key=ctx.idempotency_key)
    return f"refunded {amount:g}"


class Policy:
    def decide(self, request):
        _note(tool="policy")
        amount = request.arguments.get("amount", 0)
        if amount > 1000:
            return Decision.reject("over the limit")
        return Decision.wait() if amount > 100 else Decision.approve()


LOOK_UP = {"function": "tests.support.order_tools.look_up"}
REFUND = {"function": "tests.support.order_tools.refund", "bind": {"customer": "payload.customer"}}
