"""An API gateway that keeps monthly budgets in PostgreSQL tables which it already has.

psql "$URL" -f examples/gateway.sql && python examples/python/gateway.py "$URL"
"""

import asyncio
import sys
import tempfile
from decimal import Decimal

from coalescer import NotGranted, aio


async def serve(budgets: aio.Coalescer, key: str) -> str | None:
    """Reserves the most that a request can cost on its key and its team, and then charges what it
    did cost. Gives the reason for a no."""
    try:
        async with budgets.hold(
            key,
            table="api_keys",
            also=[{"table": "teams", "key": "search"}],
            incr={"spend": Decimal("0.50")},
            limit={"spend": {"at_most": {"field": "budget"}}},  # a NULL budget is no limit
        ) as hold:
            cost = Decimal("0.30")  # The real work goes here. An exception releases the hold.
            await hold.settle(incr={"spend": cost, "requests": 1})
    except NotGranted as no:
        own = no.receipts[0]
        if own.missing:
            return "an unknown key"
        return "the key's budget" if own.failed_limit else "the team's budget"
    return None


async def main(url: str, data: str) -> None:
    monthly = {
        "key": ["id"],
        "on_missing": "skip",
        "reset": {"fields": ["spend"], "every": "month"},
    }
    async with aio.open(data, sink=url, tables={"api_keys": monthly, "teams": monthly}) as budgets:
        for key in ("guess", "trial", "unlimited"):
            served = 0
            while (reason := await serve(budgets, key)) is None:
                served += 1
            print(f"{key}: {served} served, then stopped by {reason}")


if __name__ == "__main__":
    # A real gateway keeps this directory: it holds what is acknowledged and not yet stored.
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(sys.argv[1], directory))
