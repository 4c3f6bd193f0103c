"""The recording proxies: the reverse proxy of `proxy`, the forward proxy of `run`, and a relay for stdio servers."""
