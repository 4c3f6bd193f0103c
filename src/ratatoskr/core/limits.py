"""Sizes past which a reader refuses, so that hostile input costs bounded memory."""

MIB = 1024 * 1024

MAX_EVENT_BYTES = 64 * MIB
MAX_JSON_DEPTH = 200
MAX_CONTAINER_BYTES = 1024 * MIB
