"""Errors, sorted by what the caller should do next."""

from __future__ import annotations

from ._values import Receipt


class Error(Exception):
    """Any error of coalescer."""


class Invalid(Error, ValueError):
    """Not accepted, and it never will be in this form. Mend the call."""


class RetryLater(Error):
    """Not accepted. Make the same call again after `retry_after` seconds."""

    retry_after: float = 1.0


class RecordFull(RetryLater):
    """This record has too much pending. Other records are unaffected."""


class BufferFull(RetryLater):
    """Memory, the journal or the ids are at their cap."""


class Unavailable(RetryLater):
    """The disk, the store or the service cannot be used now."""


class InDoubt(Error):
    """The update may or may not take effect. Resend it only if it has an id."""


class Rejected(Error):
    """Accepted, but the store refused it for good. Look at the dead letters."""


class TimedOut(Error):
    """The wait ended first. What was accepted is still on its way, so do not resend it."""


class NotGranted(Error):
    """A hold was told no, so nothing is held. The `receipts` say by which limit or missing row."""

    def __init__(self, message: str, receipts: list[Receipt] | None = None) -> None:
        super().__init__(message)
        self.receipts = receipts or []


class Closed(Error):
    """Not accepted: the handle is closed, or the service is stopping. Use another."""


class Misconfigured(Error):
    """The settings are wrong. Mend them."""


class Denied(Misconfigured):
    """The service does not take this token for this call. Mend the token."""


class Locked(Misconfigured):
    """Another process uses the data directory. Stop it, or choose another directory."""


class Corrupt(Error):
    """The journal is damaged. Restore it, or run `coalescer journal salvage`."""


class BatchFailed(Error):
    """Not all of a batch was accepted. `results` has a receipt or an error for each update."""

    results: list[Receipt | Error]


_KINDS: dict[str, type[Error]] = {
    "invalid": Invalid,
    "record_full": RecordFull,
    "buffer_full": BufferFull,
    "unavailable": Unavailable,
    "in_doubt": InDoubt,
    "rejected": Rejected,
    "timed_out": TimedOut,
    "closed": Closed,
    "config": Misconfigured,
    "denied": Denied,
    "locked": Locked,
    "corrupt": Corrupt,
}


def of_kind(kind: str, message: str, retry_after: float | None) -> Error:
    error = _KINDS.get(kind, Error)(message)
    if isinstance(error, RetryLater) and retry_after is not None:
        error.retry_after = retry_after
    return error


def of_batch(results: list[Receipt | Error]) -> BatchFailed:
    failed = [place for place, result in enumerate(results) if isinstance(result, Error)]
    error = BatchFailed(
        f"{len(failed)} of {len(results)} updates failed; update {failed[0]}: {results[failed[0]]}"
    )
    error.results = results
    return error
