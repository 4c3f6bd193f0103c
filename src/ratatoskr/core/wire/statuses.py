"""Sets of HTTP statuses, named after the question that each one answers."""

NEEDS_A_KEY = (401, 403)
# A gateway failed, or the server is overloaded. 529 is not in the standard, but model servers use it.
GATEWAY_TROUBLE = (502, 503, 504, 529)

# The same request may well succeed later. 501 and 505 say that the server never will take it.
TEMPORARY = frozenset({408, 425, 429, *range(500, 600)} - {501, 505})

# The same request will get the same answer, so a retry is futile.
NOT_WORTH_RETRYING = (400, 401, 403, 404, 413, 422)
# An error with one of these may be caused by the request's content. A chat template that raises an exception gives a
# 500, or a 200 with an error event.
MAY_REFUSE_THE_CONTENT = (200, 400, 404, 409, 413, 422, 500)

# The profile's route does not match the server's.
WRONG_ROUTE = (404, 405, 422)
# The server does not know the `Last-Event-ID` that a stream was resumed with.
UNKNOWN_EVENT_ID = (400, 404, 409, 410, 416, 422)
