"""These side channels have a pane of their own. Their names are Worldtree's, and any profile may use them."""

PERSONA = "persona"
AFFECT = "affect"  # a log of the persona's mood, which is shown in the persona's pane
ADMIN = "admin"
BIFROST = "bifrost"
TOOLS = "tools"

TITLES = {PERSONA: "Persona", AFFECT: "Affect log", ADMIN: "Admin", BIFROST: "Bifrost", TOOLS: "Inventory"}
NAMED_CHANNELS = tuple(TITLES)
PERSONAL_CHANNELS = {PERSONA, AFFECT}  # they may hold personal data

# When a profile is inferred, a route whose path holds one of these words is taken for that channel.
CHANNEL_WORDS = {
    ADMIN: "admin audit ops operator",
    AFFECT: "affect vili mood emotion feeling",
    BIFROST: "bifrost bridge",
    TOOLS: "tool toolbox inventory capability capabilitie function skill",
    PERSONA: "persona agent assistant character bot cast",
}
