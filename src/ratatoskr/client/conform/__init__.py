"""Try a server against its profile, and work out which lines of the profile to change."""
