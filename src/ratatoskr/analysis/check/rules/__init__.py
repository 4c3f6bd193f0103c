"""Every finding: a module for those that a rule makes, and TOML for those that dialects report as they read."""
