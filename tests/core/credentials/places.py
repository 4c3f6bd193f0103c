"""Where a client may put a credential. `@` marks it in each."""

import json

dumps = json.dumps

# Any value in these is a credential, even a plain word.
IN_FIELDS = {
    "field": {"api_key": "@"},
    "camel case": {"authConfig": {"apiKeyConfig": {"apiKeyString": "@"}}},
    "data source": {"data_sources": [{"parameters": {"authentication": {"type": "api_key", "key": "@"}}}]},
    "encoded key": {"authentication": {"type": "encoded_api_key", "encoded_api_key": "@"}},
    "vault secret": {"auth": {"secret_name": "TREE", "secret_value": "@"}},
    "domain secret": {"domain_secrets": [{"domain": "a.example", "name": "TREE", "value": "@"}]},
    "tool server": {"tools": [{"type": "mcp", "authorization": "Bearer @"}]},
    "header map": {"headers": {"X-Tree-Key": "@", "Accept": "text/plain"}},
    "header lists": {"headers": {"Authorization": ["Bearer @"], "Accept": ["text/plain"]}},
    "named headers": {"h": [{"name": "Accept", "value": "a/b"}, {"name": "Authorization", "value": "Bearer @"}]},
    "value first": {"h": [{"value": "@", "on": True, "key": "x-api-key"}]},
    "header pairs": {"headers": [["Accept", "a/b"], ["x-api-key", "@"]]},
    "header lines": {"extra": ["Accept: a/b", "Authorization: Bearer @"]},
    "key map": {"apiKeys": {"oak": "@"}},
    "key list": {"api_keys": ["@"]},
    "key objects": {"apiKeys": [{"provider": "oak", "id": "first", "key": "@"}]},
    "environment": {"env": {"TREE_KEY": "@", "KEY_FILE": "/etc/key", "USE_AUTH": "true"}},
    "personal token": {"env": {"FORGE_PAT": "@"}},
    "variable list": {"env": [{"name": "DB_PASS", "value": "@"}]},
    "assignments": {"args": ["run", "-e", "DB_PASSWORD=@"]},
    "flag": {"args": ["--port", "80", "--api-key", "@", "--verbose"]},
    "glued flag": {"args": ["--access-token=@"]},
    "login": {"auth": {"user": "ann", "pass": "@"}},
    "socket login": {"action": "authenticate", "data": {"key": "@"}},
    "named variable": {"inputs": [{"variable": "api_key", "value": "@"}]},
    "grant": {"code": "@", "grant_type": "authorization_code", "client_id": "app"},
    "verifier": {"code_verifier": "@"},
    "URL password": {"dsn": "postgres://ann:@@db.example/main"},
    "URL parameter": {"server_url": "https://a.example/mcp?profile=p&apiKey=@"},
    "tool arguments": {"function": {"arguments": dumps({"q": 'é "x"\n', "api_key": "@"})}},
    "arguments twice": {"arguments": dumps({"config": dumps({"headers": {"X-Token": "@"}})})},
    "JSON as a key": {"credentials": dumps({"type": "service_account", "private_key": "@"})},
}
# These take a value that looks generated.
IN_TEXT = {
    "URL key": {"image_url": "https://a.example/i.png?key=@&size=2"},
    "signed URL": {"image_url": "https://a.example/i.png?X-Amz-Signature=@"},
    "URL user": {"repo": "https://@@forge.example/a.git"},
    "URL in a prompt": {"content": "Open redis://:@@cache:6379, then stop."},
    "command": {"command": "curl -H 'Authorization: Bearer @' https://a.example"},
    "curl login": {"command": "curl -u ann:@ https://a.example"},
    "dotenv": {"content": "DEBUG=1\nTREE_API_KEY=@\nPORT=80"},
    "config file": {"content": 'It says:\n  "client_secret": "@",\n'},
    "connection string": {"connection_string": "Server=db;Password=@;Encrypt=true"},
    "storage key": {"connection_string": "AccountName=oak;AccountKey=@;EndpointSuffix=a.example"},
    "said in words": {"content": "My API key is @. Why is it refused?"},
    "named variant": {"env": {"API_KEY_OAK": "@", "AUTH_CLIENT_ID": "7c1e5a9f3b2d4e60", "TOKEN_DIR": "/a/B1c2D3e4f5"}},
    "bare pair": {"h": [["x-api-key", "@"]]},
    "random login": {"credentials": {"oak": "@"}},
}
IN_HEADERS = {
    "Authorization": "Bearer @",
    "X-Goog-Api-Key": "@",
    "Cookie": "sid=@",
    "X-Gateway-Config": dumps({"targets": [{"provider": "oak", "api_key": "@"}]}),
    "Sec-WebSocket-Protocol": "realtime, insecure-api-key.@, beta.v1",
    "X-Api-Key-Backup": "@",
    "X-Honeycomb-Team": "@",
    "Referer": "https://a.example/?access_token=@",
}
IN_OTHER_BODIES = {
    "form": "grant_type=authorization_code&code=@&client_id=app",
    "JSON in a form": "n=1&config=%7B%22api_key%22%3A%22@%22%7D",
    "JSON part": '--b\r\nContent-Disposition: form-data; name="s"\r\nContent-Type: a/b\r\n\r\n'
    '{"apiKeys":["@"]}\r\n--b--',
    "lines": '{"n": 1}\n{"auth": {"key": "@"}}\n',
    "cut short": '{"n": 1, "apiKeys": {"oak": "@',
    "stray quote": '{"say": "a 5" nail", "api_key": "@"}',
    "single quotes": "{'api_key': '@'}",
    "escaped slashes": '{"dsn": "postgres:\\/\\/ann:@@db\\/main"}',
}
PROSE = [
    "Ask me anything; an API key is not-needed with ollama or lm-studio.",
    "My password: hunter. The token is wrong, and the secret is to wait.",
    'headers = {"Authorization": f"Bearer {token}"}\nsorted(rows, key=len)\napi_key = os.environ["API_KEY"]',
    "client = Client(api_key=settings.api_key2, password=get_password())",
    "Use postgres://user:password@localhost/db or https://a.example/?key=name&token={token}&api_key=YOUR_API_KEY",
    "Set OPENAI_API_KEY=sk-your-key-here-0000000000000 or export DB_PASSWORD=$SECRET",
    "An API key is required; the secret key is wrong, and an access key: see-section-2.",
    dumps({"type": "key", "key": "Enter", "require_password": "yes", "syncToken": "9fceb02d0ae598e95dc9"}),
    "commit 9fceb02d0ae598e95dc970b74767f19372d61af8, é 木 🌳 \\ %41 \u2028",
    dumps({"dependencies": {"jsonwebtoken": "^9.0.0", "next-auth": "4.24.5"}, "code": "print(1)", "token": "ethereum"}),
]


def planted(template, value):
    """`@@` is a credential before a URL's own `@`."""
    text = template if isinstance(template, str) else dumps(template)
    return text.replace("@@", "@\0").replace("@", value).replace("\0", "@")
