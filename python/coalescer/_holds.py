"""What a hold sends, written once for threads and for asyncio."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from ._errors import NotGranted
from ._values import Key, Members, Receipt, Seconds

_Handle = TypeVar("_Handle")
_RECORD = ("table", "key")
_AMOUNTS = ("incr", "take")


def _only(update: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: update[name] for name in names if name in update}


class Plan:
    """A hold's updates, and whether it still has to be ended."""

    def __init__(
        self,
        key: Key,
        members: Members,
        also: Iterable[Mapping[str, Any]],
    ) -> None:
        first: dict[str, Any] = {"key": key, **members}
        self.id = str(first.pop("id", None) or uuid.uuid4())
        self._ttl: Seconds | None = first.pop("ttl", 300)
        self._updates = [first, *({**first, **other} for other in also)]
        self.receipts: list[Receipt] = []
        self.is_open = False

    def holds(self) -> list[dict[str, Any]]:
        return [{**update, "hold": {"id": self.id, "ttl": self._ttl}} for update in self._updates]

    def answered(self, receipts: list[Receipt]) -> None:
        self.receipts = receipts
        self.is_open = all(receipts)
        for update, receipt in zip(self._updates, receipts, strict=True):
            table = update.get("table") or "records"
            if receipt.missing:
                raise NotGranted(f"{table} has no such record", receipts)
            if receipt.failed_limit:
                field, side = receipt.failed_limit
                raise NotGranted(f"{field} of {table} would pass its {side}", receipts)
        if not self.is_open:
            raise NotGranted("the hold was not granted", receipts)

    def settles(self, members: Members) -> list[dict[str, Any]]:
        self.is_open = False
        return [{**_only(it, _RECORD), **members, "settle": self.id} for it in self._updates]

    def endings(self, has_raised: bool) -> list[dict[str, Any]]:
        """What ends it with its block: a release after an exception, and else a charge of all."""
        names = _RECORD if has_raised else _RECORD + _AMOUNTS
        updates = [{**_only(it, names), "settle": self.id} for it in self._updates if self.is_open]
        self.is_open = False
        return updates


class BaseHold(Generic[_Handle]):
    """The part of a hold that waits for nothing."""

    def __init__(self, coalescer: _Handle, plan: Plan) -> None:
        self._coalescer, self._plan = coalescer, plan
        self.id = plan.id

    @property
    def receipts(self) -> list[Receipt]:
        """One for each of its records."""
        return self._plan.receipts
