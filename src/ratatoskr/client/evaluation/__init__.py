"""Send a set of prompts to a server, and report on the replies."""
