"""An API gateway that holds budgets in PostgreSQL tables which it already has.

psql "$URL" -f examples/gateway.sql && python examples/python/gateway.py "$URL"
"""

import asyncio
import sys
import tempfile
from decimal import Decimal

from coalescer import aio


def charge(table: str, key: str, cost: Decimal, request: str) -> dict[str, object]:
    """A NULL budget is no limit."""
    return {
        "table": table,
        "key": key,
        "id": request,
        "incr": {"spend": cost, "requests": 1},
        "limit": {"spend": {"at_most": {"field": "budget"}}},
    }


async def admit(budgets: aio.Coalescer, key: str, request: str) -> str | None:
    """Charges the key and its team together or not at all. Gives the reason for a no."""
    cost = Decimal("0.30")
    own, team = await budgets.write_atomic(
        [charge("api_keys", key, cost, request), charge("teams", "search", cost, request)]
    )
    if own.failed_limit:
        return "the key's budget"
    return "the team's budget" if team.failed_limit else None


async def main(url: str, data: str) -> None:
    existing_rows = {"key": ["id"], "on_missing": "skip"}
    tables = {"api_keys": existing_rows, "teams": existing_rows}
    async with aio.open(data, sink=url, answers="local", tables=tables) as budgets:
        for key in ("trial", "unlimited"):
            answers = await asyncio.gather(
                *(admit(budgets, key, f"{key}-{n}") for n in range(1000))
            )
            reason = next(filter(None, answers), "nothing")
            print(f"{key}: {answers.count(None)} of 1000 served, then stopped by {reason}")


if __name__ == "__main__":
    # A real gateway keeps this directory: it holds what is acknowledged and not yet stored.
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(sys.argv[1], directory))
