"""Amounts as people read them."""


def duration(microseconds: float) -> str:
    seconds = microseconds / 1e6
    if abs(seconds) < 0.00995:
        return f"{seconds * 1e3:.1f} ms"
    if abs(seconds) < 0.9995:
        return f"{seconds * 1e3:.0f} ms"
    if abs(seconds) < 59.995:
        return f"{seconds:.2f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def plural(count: int, singular: str, several: str = "") -> str:
    """The word that goes with a count: `plural(2, "call")` is "calls", and `plural(1, "is", "are")` is "is"."""
    if count == 1:
        return singular
    return several or f"{singular}s"


def counted(count: int, noun: str, several: str = "") -> str:
    """A count with its noun, such as "1 call" or "1,200 calls"."""
    return f"{count:,} {plural(count, noun, several)}"


def amount(count: int) -> str:
    """A count in at most six characters."""
    if abs(count) < 100_000:
        return f"{count:,}"
    if abs(count) >= 10**12:
        return "huge"
    if count < 999_500:
        return f"{count / 1e3:.0f}k"
    return f"{count / 1e6:.1f}M" if count < 999e6 else f"{count / 1e6:.0f}M"


def dollars(cost: float) -> str:
    if cost >= 1 or not cost:
        return f"${cost:,.2f}"
    return f"${cost:.4f}" if cost >= 0.00005 else "<$.0001"
