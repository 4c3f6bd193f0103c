"""Send one recorded turn again: changed (`resend`), or cut down until it is minimal (`shrink`)."""
