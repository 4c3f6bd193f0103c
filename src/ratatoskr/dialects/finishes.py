"""Say what a finish reason means. Gateways pass one vendor's words on in another's API, so all are known everywhere."""

from ratatoskr.dialects.vendors import VENDORS
from ratatoskr.dialects.vendors.description import FinishMeaning

_MEANINGS = {word: meaning for vendor in VENDORS for meaning, words in vendor.finish_reasons.items() for word in words}
_UNKNOWN = FinishMeaning("unknown", "no API that is known here has this reason")


def finish_meaning(reason: str | None) -> FinishMeaning:
    return _MEANINGS.get((reason or "").lower().replace("-", "_").removeprefix("task_state_"), _UNKNOWN)
