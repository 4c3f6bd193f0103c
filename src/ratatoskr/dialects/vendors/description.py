"""A vendor is described in these types."""

from typing import Literal, TypeAlias

from msgspec import Struct

# After a `pause` the caller is expected to carry the reply on.
FinishKind: TypeAlias = Literal["stopped", "calls", "limit", "filter", "failure", "pause", "unknown"]


class FinishMeaning(Struct, frozen=True):
    """This is what a finish reason means. `gloss` is shown to the user."""

    kind: FinishKind
    gloss: str

    @property
    def is_short(self) -> bool:
        """It is true if the model was stopped before it had finished."""
        return self.kind in ("limit", "filter", "failure")


# These meanings are shared. One that only a single vendor has is written in its description.
FINISHED = FinishMeaning("stopped", "the model finished")
STOP_SEQUENCE = FinishMeaning("stopped", "the model wrote a stop sequence")
CANCELLED = FinishMeaning("stopped", "the caller stopped it")
CALLED_A_TOOL = FinishMeaning("calls", "the model called a tool")
OUTPUT_LIMIT = FinishMeaning("limit", "the output limit was reached")
CONTEXT_FULL = FinishMeaning("limit", "the context window is full")
OUT_OF_BUDGET = FinishMeaning("limit", "the server's budget ran out")
OUT_OF_TIME = FinishMeaning("limit", "the server's time ran out")
FILTERED = FinishMeaning("filter", "a content filter stopped it")
CLASSIFIED_UNSAFE = FinishMeaning("filter", "a safety classifier stopped it")
GUARDRAIL = FinishMeaning("filter", "the account's own guardrail stopped it")
MALFORMED_CALL = FinishMeaning("failure", "the server could not parse the model's tool call")
MALFORMED_OUTPUT = FinishMeaning("failure", "the server could not parse the model's output")
GAVE_UP = FinishMeaning("failure", "the server aborted the request")
FAILED = FinishMeaning("failure", "the server gives no details")
TO_BE_CONTINUED = FinishMeaning("pause", "the client must send the reply back to continue it")
WAITS_FOR_USER = FinishMeaning("pause", "it waits for the user")

Names: TypeAlias = tuple[str, ...]


class TokenFields(Struct, frozen=True, kw_only=True):
    """Each field lists the JSON Pointers at which a reply's usage object may hold that count."""

    cached: Names = ()
    cache_write: Names = ()
    reasoning: Names = ()
    tool_input: Names = ()  # what the vendor's own tools added to the prompt
    total: Names = ()
    # These only affect the price. The keys of `priced_apart` and `terms` are the names that genai-prices uses.
    priced_apart: dict[str, Names] = {}  # counts that have a rate of their own, such as audio tokens
    by_modality: dict[str, Names] = {}  # lists of counts by modality; `{}` in a key stands for the modality
    terms: dict[str, Names] = {}  # words that select other rates, such as a service tier
    cost: dict[str, float] = {}  # where it states what it billed, with the dollars that one unit is worth


class RequestFields(Struct, frozen=True, kw_only=True):
    """Each field lists the JSON Pointers at which a request may hold that setting."""

    output_limit: Names = ()
    context_limit: Names = ()
    stop_sequences: Names = ()
    choice_count: Names = ()
    include_usage: Names = ()
    answer_schema: Names = ()
    answer_format: Names = ()
    tool_choice: Names = ()
    parallel_calls: Names = ()
    output_media: Names = ()
    store: Names = ()
    generate: Names = ()  # false if the request only warms the cache
    prewarm: Names = ()  # true if it does
    server_trimming: Names = ()


class ModelFamily(Struct, frozen=True, kw_only=True):
    """This is how a family of models behaves, whoever serves it.

    Markup is what the model writes for its server to parse, and so should never reach the answer. Each pattern is a
    regular expression that starts with a literal character, has no capturing group, and does not look past its own end.
    """

    name: str  # a model belongs to the family if its name holds this
    writes_thinking_tags: bool = False  # it writes `<thinking>` in its answer of its own accord
    needs_its_reasoning: bool = False  # its maker says that its thinking must be sent back while it is using tools
    is_proprietary: bool = False  # nobody can run it at home, so any server that offers it pays its maker's price
    smallest_cached_prompt: dict[str, int] = {}  # tokens, by a pattern for the model's name, where it is not 1,024
    more_roles: Names = ()  # that its chat template knows, beyond system, user, assistant and tool
    thinking_markup: Names = ()
    call_markup: Names = ()
    control_markup: Names = ()


class Vendor(Struct, frozen=True, kw_only=True):
    """This is all that is known of one service, model server or SDK, apart from how to read its dialect."""

    name: str  # OpenTelemetry's `gen_ai.provider.name`, where it lists one
    rank: int = 2  # where a request or a reply holds several vendors' fields for one thing, the lowest rank's counts

    # Where it is. `run` records these hosts without being told to.
    hosts: Names = ()  # a `*` stands for one label
    local_servers: Names = ()  # where its clients go unless they are told otherwise
    url_variable_words: Names = ()  # patterns for the word in its base-URL variables, such as ACME in ACME_BASE_URL
    needs_own_url: bool = False  # its clients do not work with a plain base URL on loopback
    housekeeping: Names = ()  # patterns for the host and path of requests that are no turns, such as telemetry
    telemetry: Names = ()  # patterns for the end of a path, on any host, to which its SDK reports in the background
    telemetry_hosts: Names = ()  # patterns for hosts that take nothing but such reports

    # How a client proves who it is. `dialects/keys.py` says where a key is sent.
    key_variables: Names = ()
    bearer_variables: Names = ()  # those of them that it prefers for an `Authorization` header
    url_variables: Names = ()  # its base-URL variables, beyond ACME_BASE_URL and ACME_API_BASE for ACME_API_KEY
    customers_hosts: Names = ()  # patterns for those of `hosts` that anyone can register, and so get no key
    key_places: Names = ()  # the headers and query parameters that hold the key
    signing_variables: Names = ()  # its clients sign requests with all of these together
    login_variables: Names = ()  # any of these gives its clients another way to sign

    # Its headers, in lower case.
    account_headers: Names = ()  # response headers that name the caller's account
    echoed_headers: Names = ()  # response headers that a client must send back while the model uses tools
    filter_headers: dict[str, str] = {}  # response headers that show a server which holds replies back, with its name
    cost_headers: Names = ()  # response headers that state what the reply cost, in US dollars
    retry_headers: Names = ()  # request headers that count the tries before this one
    one_try_headers: Names = ()  # other request headers that are untrue when the request is sent again
    sdk_headers: Names = ()  # request headers that its SDK adds by itself; a final `*` stands for any ending
    changing_header_words: Names = ()  # a header with one of these in its name may differ in every request

    # What it takes without an error, and does not act on. These hold only for requests that go to this very server.
    ignored_settings: dict[str, Names] = {}  # JSON Pointers, by the dialect of the request
    drops_other_roles: bool = False  # it hands a role such as `developer` to the model's template as it is

    # Its words. Gateways pass one vendor's on in another's API, so all of them are looked for everywhere.
    tokens: TokenFields = TokenFields()
    request: RequestFields = RequestFields()
    stored_settings: Names = ()  # request fields that name settings on the server, which may hold tools
    user_fields: Names = ()  # request fields that name the application's user
    conversation_fields: Names = ()  # request fields that label a conversation
    label_fields: Names = ()  # request fields that hold an object of the application's own labels
    finish_reasons: dict[FinishMeaning, Names] = {}  # in lower case, with `_` for `-`
    models: tuple[ModelFamily, ...] = ()

    @property
    def base_url_variables(self) -> Names:
        """Its clients send the key to the URL in any of these."""
        stems = [name.removesuffix("_API_KEY") for name in self.key_variables[:1] if name.endswith("_API_KEY")]
        return (*(f"{stem}_{ending}" for stem in stems for ending in ("BASE_URL", "API_BASE")), *self.url_variables)
