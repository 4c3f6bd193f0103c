from ratatoskr.dialects.normalise import without_volatile_text

steadied = without_volatile_text
