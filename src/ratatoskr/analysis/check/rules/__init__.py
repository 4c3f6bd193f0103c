"""Every finding, with its words and its example, beside the rule that reports it.

The modules named `reader_*` hold no rule. They describe the findings that dialects report as they read a stream.
"""

# Rules with the same base class run in this order. A rule that is not listed runs after those that are, in the order
# of its name, so a new rule needs a line here only if its order matters.
ORDER = (
    # `Endings` must be the first that may claim what a dialect found at the close of a stream.
    "Endings",
    # A burst withdraws the note about the stall before it.
    "Stalls",
    "Bursts",
    # If two candidates fit a refusal equally well, the one from the earlier rule is reported.
    "Duplicates",
    "Faithfulness",
    "ChangedFields",
    "GarbledContent",
    "SwappedResults",
    "MalformedRequest",
    "Pairing",
    "Forks",
    "StaleReferences",
    "IgnoredPauses",
    "SessionIds",
    "ListedTools",
)
