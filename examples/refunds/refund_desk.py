"""The shop's side: its orders, and a ledger of refunds in SQLite."""

import os
import sqlite3
import tempfile
from contextlib import closing

from guildry import ToolContext

ORDERS = [
    {"order": "A-17", "customer": "c-101", "item": "teapot", "total": 24.0, "status": "delivered"},
    {"order": "B-52", "customer": "c-202", "item": "desk lamp", "total": 129.0, "status": "lost in transit"},
]


def list_orders(customer: str) -> list[dict]:
    """List the customer's orders."""
    return [order for order in ORDERS if order["customer"] == customer]


def refund(customer: str, order: str, amount: float, ctx: ToolContext) -> str:
    """Pay back all or part of an order."""
    totals = {each["order"]: each["total"] for each in list_orders(customer)}
    if order not in totals:
        raise LookupError(f"the customer has no order {order}")
    path = os.environ.get("REFUNDS_DB", os.path.join(tempfile.gettempdir(), "refunds.db"))
    with closing(sqlite3.connect(path)) as ledger, ledger:
        ledger.execute(
            "CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id TEXT, amount REAL)"
        )
        # If a worker dies between paying and recording that it has, the call comes again with the same key.
        ledger.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (ctx.idempotency_key, order, amount))
        [paid] = ledger.execute("SELECT sum(amount) FROM refunds WHERE order_id = ?", (order,)).fetchone()
        if amount <= 0 or paid > totals[order]:
            raise ValueError(
                f"an order's refunds must be positive, and add up to {totals[order]:.2f} at most"
            )
    return f"refunded {amount:.2f} on {order}"
