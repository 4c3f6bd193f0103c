"""Secrets as tools print them, and text that only looks like one. `§` marks the secret in each form."""

import json
import random
import string

import pytest

from ratatoskr.core.credentials.detector import keys_in_command, without_keys
from ratatoskr.core.credentials.found import replaced
from ratatoskr.core.credentials.requests import in_body, in_log, in_url

RANDOM, TYPED = "Zq07Lm2Vb9Xc4Nr8Tt1w", "Maple!tree7"
SECRET_YAML = "apiVersion: v1\ndata:\n  dsn: §\nkind: Secret\nmetadata:\n  name: shop-db-7\ntype: Opaque"

# In these, a password that a person chose is found too.
PASSWORDS = [
    # Environments
    "HOME=/root\nDB_PASSWORD=§\nPORT=80",
    'declare -x PGPASSWORD="§"',
    "export MYSQL_PWD='§'",
    "REDIS_PASS=§  # staging",
    "     7\tADMIN_PW=§\n     8\tDEBUG=1",
    ".env.prod:3:SMTP_PASSWORD=§",
    "-DB_PASSWORD=§\r\n+DB_PASSWORD=${DB_PASSWORD}",
    '$env:DB_PASSWORD = "§"',
    "DB_PASSWORD                    §",
    "DBPASS=§",
    "set -gx DB_PASSWORD §",
    "setenv DB_PASSWORD §",
    "environ({'DB_PASSWORD': '§', 'LANG': 'C'})",
    # Kubernetes and Docker
    "env:\n  - name: DB_PASSWORD\n    value: §\n  - name: PORT\n    value: '80'",
    '  12→  - name: "DB_PASSWORD"\n  13→    value: "§"',
    "- name: DB_PASSWORD \n  value: §",
    '<add key="DbPassword"\tvalue="§" />',
    "app.cfg:3:password:§",
    "+        - name: DB_PASSWORD\n+          value: §",
    "k8s/app.yaml:12:  - name: DB_PASSWORD\nk8s/app.yaml-13-    value: §",
    "     8\tkind: Secret\n     9\tdata:\n    10\t  db: §\n    11\ttype: Opaque",
    "@@ -1,3 +1,4 @@\n kind: Secret\n data:\n+  db: §\n type: Opaque",
    "    args:\n    - --password\n    - §\n    - --verbose",
    '"Cmd": [\n    "redis-server",\n    "--requirepass",\n    "§"\n]',
    "    Environment:\n      DB_HOST:               db\n      DB_PASSWORD:           §",
    SECRET_YAML,
    "apiVersion: v1\nkind: Secret\nstringData:\n  db: '§'\n---\n"
    "apiVersion: v1\nkind: ConfigMap\ndata:\n  zone: eu-west-1a",
    json.dumps({"apiVersion": "v1", "data": {"dsn": "§"}, "kind": "Secret"}, indent=2, ensure_ascii=False),
    "kubectl create secret generic db --from-literal=password=§",
    "    environment:\n      - POSTGRES_PASSWORD=§",
    "    environment:\n      JWT_SECRET: §",
    'Result:\n"Env": [\n  "MYSQL_ROOT_PASSWORD=§",\n  "PATH=/bin"\n]',
    "ENV DB_PASSWORD §",
    "docker run -e POSTGRES_PASSWORD=§ -p 5432:5432 postgres",
    # Commands
    "mysql -u root -p§ app",
    "mysqldump -h db \\\n  -p'§' app > app.sql",
    "sshpass -p '§' ssh ann@host",
    "docker login registry.test -u ann -p §",
    "az login --service-principal -u app -p § --tenant t",
    "echo '§' | docker login -u ann --password-stdin",
    "echo § | sudo -S ls",
    "echo 'ann:§' | chpasswd",
    "redis-cli -h cache -a § ping",
    "mongosh -u ann -p § shop",
    "sqlcmd -S db -U sa -P '§'",
    "ldapsearch -x -D cn=admin -w § -b dc=test",
    "PGPASSWORD=§ psql -h db",
    "mosquitto_pub -u ann -P § -t news",
    "twine upload -u ann -p § dist/*",
    "smbclient //host/share -U ann%§",
    "gh secret set DB_PASSWORD --body §",
    "http -a ann:§ a.test",
    "sqlplus ann/§@shop",
    "unzip -P § a.zip",
    "htpasswd -bc users ann §",
    "openssl rsa -in a.pem -passin pass:§",
    "keytool -list -storepass § -keystore a.jks",
    "java -Ddb.password=§ -jar app.jar",
    "wget --password § https://a.test",
    "CREATE USER 'ann'@'%' IDENTIFIED BY '§';",
    "ALTER ROLE ann WITH PASSWORD '§';",
    # Files
    "machine db.test login app password §",
    "machine db.test\n  login app\n  password §\n",
    "db.test:5432:shop:ann:§\n",
    "bind 127.0.0.1\nrequirepass §\n",
    "[client]\nuser = ann\npassword = §\n",
    "database:\n  password: §\n  pool: 5",
    "spring.datasource.password=§",
    "<server><password>§</password></server>",
    '<add key="SmtpPassword" value="§" />',
    "define( 'DB_PASSWORD', '§' );",
    "'password' => '§',",
    'password := "§"',
    'password: str = "§"',
    'os.environ.get("DB_PASSWORD", "§")',
    'connect(user="ann", password="§")',
    'requests.get(url, auth=("ann", "§"))',
    "HTTPBasicAuth(user, '§')",
    "smtp.login('ann', '§')",
    'source.setPassword("§");',
    "connect(process.env.DB_PASSWORD || '§');",
    'variable "db_password" {\n  default = "§"\n}',
    json.dumps({"ParameterKey": "DBPassword", "ParameterValue": "§"}, ensure_ascii=False),
    "password: |\n  §\nuser: ann",
    "password: &shared §",
    "bindpw §",
    "**Password:** `§`",
    "| password | § |",
    # Tables
    "name,password,role\r\nann,§,admin\r\nbob,§,guest\r\n",
    '"id";"password"\n"1";"§"',
    "     1\tname,password\n     2\tann,§",
    " id | password\n----+---------\n  1 | §\n(1 row)",
    "+------+----------+\n| name | password |\n+------+----------+\n| ann  | § |\n+------+----------+",
    # Colours, as `grep --color` and `jq` print them
    "\x1b[01;31m\x1b[KDB_PASSWORD\x1b[m\x1b[K=§",
    '\x1b[34;1m"password"\x1b[0m: \x1b[0;32m"§"\x1b[0m',
    "password: \x1b[32m§\x1b[0m",
    # Connection strings
    "host=db user=ann password=§ sslmode=require",
    "Server=db;Uid=ann;Pwd=§;Encrypt=true",
    "Password=§;Server=db",
    "ann:§@tcp(db:3306)/shop",
    "jdbc:oracle:thin:ann/§@db:1521:shop",
]
TOKENS = [
    "SECRET_KEY_BASE=§",
    "  secret_key_base: §",
    "DB_PASSWORD_PROD=§",
    "GITHUB_TOKEN_CI=§",
    json.dumps({"SECRET_KEY_BASE": "§"}, ensure_ascii=False),
    "aws_secret_access_key = §",
    "aws configure set aws_secret_access_key §",
    "//registry.test/:_authToken=§",
    "    client-key-data: §",
    "PresharedKey = §",
    "Settings(\n    STRIPE_KEY=§,\n    API_TOKEN=§,\n)",
    "read shop/api_key:§ from the vault",
    "RABBITMQ_ERLANG_COOKIE=§",
    "OTEL_EXPORTER_OTLP_HEADERS=x-team=§",
    "curl -b 'sessionid=§' a.test",
    "A temporary password is generated for root@localhost: §\nReady.",
    "name\tapi_key\nshop\t§",
    "Key        Value\n---        -----\napi_key    §",
    'const apiKey: string = "§";',
    '{\n  name  = "API_TOKEN"\n  value = "§"\n}',
]
NO_SECRETS = [
    # Reports and logs
    "PASS: localhost:8000\nPASS: test_login_redirects\nPASS: test_oauth2_v3_flow",
    "--- PASS: TestAuth2Factor3Step (0.01s)\nPASS=12 FAIL=0\nTESTS_PASS=128",
    "tests/test_token.py::test_token::test_expires_in_3600s PASSED",
    "reset_password: 1200ms\nauth: 10.0.0.12:9000\ntoken: 2026-01-31T10:00:00Z",
    "PWD=/home/Ann/Proj2024x\nOLDPWD=/srv/App2024a\nSSH_AUTH_SOCK=/tmp/ssh-Xk2f9Qw7/agent.1234",
    "AUTH=http://auth.internal:8080/v2\nDB_PASSWORD_FILE=/run/secrets/db2024x",
    "API_KEY_ID=7c1e5a9f3b2d4e60\nTOKEN_ADDRESS=0x7c1e5a9f3b2d4e607c1e\nSECRET_VERSION_ID=7c1e5a9f3b2d4e60",
    "MYSQL_ALLOW_EMPTY_PASSWORD=yes\nPASSWORD_MIN_LENGTH=12\nMAX_TOKENS=4096\nRENDER_PASS=shadow",
    "GPG_KEY=7C1E5A9F3B2D4E607C1E5A9F3B2D4E607C1E5A9F\n/etc/passwd:1:root:x:0:0:root:/root:/bin/bash",
    "arn:aws:secretsmanager:us-west-2:123456789012:secret:Shop1-a1b2c3",
    "name,password\nann,********\nbob,changeme\ncat,missing",
    "http://localhost:8000/@ann and http://host:$PORT/a@b.test and http://[::1]:80/@ann",
    "NAME   IMAGE\nauth   7c1e5a9f3b2d4e60",
    "kubectl get secret shop-db-7d9f8b6c5",
    "Data\n====\npassword:  16 bytes",
    # Source code
    "password = request.form['password']\npassword = getpass()\npassword = new_password2",
    "user = User(\n    password=hashed_password1,\n    token=token2\n)",
    "SECRET_KEY=os.environ.get('SECRET_KEY')\nDB_PASSWORD=settings.db_password\nPASSWORD=DB_PASSWORD",
    "password: string;\npassword: String!\npassword: Optional[str] = None\npassword: z.string().min(8)",
    "if password == other1234value:\n    $token->value1234x = 1",
    'fields = ["password", "address2"]\nRESET_PASSWORD="reset_password"',
    'url = "password=" + pw1 + "&user=" + name\ndsn = "password="+secret1+";"',
    "UPDATE users SET password = @password WHERE token = $1;",
    'errors = {password: "Password needs 8 characters!"}',
    "private_key: ed25519.Ed25519PrivateKey,\nprivate_key: Ed25519X448PrivateKey",
    "from keys import (\n    Ed25519PrivateKey,\n    Ed25519PublicKey,\n)",
    "call(name, password, x,\n     row1, column2x, y,\n)",
    'field_of_auth(response, "resource_metadata")',
    'kind: "NAME" || "PASSWORD" || "PHONE"',
    'RESET_PASSWORD = "auth/RESET_PASSWORD"',
    "token = d[k][0].get(x)\napi_key: qwen3-coder-next-v2",
    "password = sha256(raw)\npassword: bytes32",
    # Placeholders, and what was hidden already
    "DB_PASSWORD=${DB_PASSWORD}\nDB_PASSWORD=$(cat pw.txt)\nDB_PASSWORD=<password>\nDB_PASSWORD=\nPORT=8080",
    "password: '{{ vault_db_password }}'\npassword: ${{ secrets.DB_PASSWORD }}\npassword: *db_password",
    "DB_PASSWORD=changeme\nDB_PASSWORD=your_password_here\nDB_PASSWORD=********\nDB_PASSWORD=[REDACTED]",
    "OPENAI_API_KEY=sk-...4f2a\nAPI_KEY=ab12****************9xyz",
    "- name: DB_PASSWORD\n  valueFrom:\n    secretKeyRef:\n      name: shop-db-2024\n      key: password",
    "DB_PASSWORD:  <set to the key 'password' in secret 'db'>  Optional: false",
    "password: vault:secret/data/db#pw1\npassword: op://shop/db/password2",
    # Commands with no password in them
    "mysql -u root -p app\nmysql -P3306 --port=3306\nmysql -p$MYSQL_PWD\nmysql -u root -p<password>",
    "socks5h://<username>:<password>@proxy-host",
    "docker run --name mysql -p3306:3306 mysql\ndocker run --name mongo -p 27017:27017 mongo",
    "find /var/lib/mysql -print0\nmkdir -p build2024\nssh -p 2222 host",
    'echo "$TOKEN" | docker login --password-stdin',
    "The machine learning password reset flow. Users are identified by email.",
    "-----END PRIVATE KEY-----\nDATABASE_HOSTNAME=db",
    "apiVersion: v1\nkind: ConfigMap\ndata:\n  zone: eu-west-1a",
]


def masked_in_a_prompt(text):
    body = json.dumps({"messages": [{"role": "tool", "content": text}]})
    return json.loads(replaced(body, in_body(body), lambda _: "§"))["messages"][0]["content"]


@pytest.mark.parametrize(
    ("form", "secret"), [*((form, RANDOM) for form in PASSWORDS + TOKENS), *((form, TYPED) for form in PASSWORDS)]
)
def test_the_secret_is_masked_and_nothing_else(form, secret):
    text = form.replace("§", secret)
    assert masked_in_a_prompt(text) == form
    assert secret not in replaced(text, in_log(text), lambda _: "§")


@pytest.mark.parametrize("text", NO_SECRETS)
def test_text_that_only_looks_like_a_secret_stays(text):
    assert masked_in_a_prompt(text) == text


@pytest.mark.parametrize("text", NO_SECRETS[:6])
def test_a_report_stays_in_a_reply_and_in_a_log_too(text):
    assert (without_keys(text), list(in_log(text))) == (text, [])


@pytest.mark.parametrize(
    "secret",
    ["sunshine", "p@ss;w0rd&x", "aB3(x9<kq}z", "a\\b7,c#d", "blue.river.mole", "{8fKq2Lm9zUu", "qwjd hfke plmz xbcv"],
)
def test_a_password_is_masked_whole_whatever_signs_it_holds(secret):
    assert masked_in_a_prompt(f"DB_PASSWORD={secret}\nPORT=80") == "DB_PASSWORD=§\nPORT=80"


@pytest.mark.parametrize("secret", ["pQ7/zzK91mWx", "pQ7#zzK91mWx", "pQ7?zzK91mWx", "pQ7@zzK91mWx"])
def test_a_password_that_was_not_escaped_in_a_url_is_masked_whole(secret):
    assert (
        masked_in_a_prompt(f"Could not reach postgres://ann:{secret}@db/shop")
        == "Could not reach postgres://ann:§@db/shop"
    )


@pytest.mark.parametrize(
    "form", ["API_TOKEN=§\nA=1", "db:\n  password: §\n  a: 1", "a:\n  api_key: §", 'f(api_key="§")']
)
@pytest.mark.parametrize(
    ("alphabet", "most_missed"),
    [
        (string.ascii_letters + string.digits, 3),
        (string.ascii_lowercase + string.digits, 6),
        (string.ascii_letters + string.digits + "!@#$%^&*()-_=+[]{}<>:;,.?~|/", 18),
    ],
    ids=["letters and digits", "lower case and digits", "with signs"],
)
def test_a_random_secret_is_found_whatever_its_alphabet(form, alphabet, most_missed):
    """A few of 300 happen to spell words or code."""
    draw = random.Random(1)
    secrets = ["".join(draw.choices(alphabet, k=20)) for _ in range(300)]
    missed = [secret for secret in secrets if secret[-9:-1] in masked_in_a_prompt(form.replace("§", secret))]
    assert len(missed) <= most_missed


def test_a_passphrase_may_be_plain_words():
    assert masked_in_a_prompt("db:\n  password: maple-tree-by-the-door\n") == "db:\n  password: §\n"
    assert masked_in_a_prompt("PGPASSWORD=maple psql") == "PGPASSWORD=§ psql"


@pytest.mark.parametrize(
    "form",
    [
        "password: §",
        "database:\n  user: ann\n  password: §\n  pool: 5",
        "[client]\nuser = ann\npassword = §\n",
        "spring.datasource.password=§",
        'connect(user="ann", password="§")',
        "<server><password>§</password></server>",
    ],
)
def test_a_password_may_be_a_plain_word(form):
    assert masked_in_a_prompt(form.replace("§", "maple")) == form


@pytest.mark.parametrize(
    "text",
    [
        "class Login:\n    user: str\n    password: str\n    old_password: SecretStr",
        "const user = {\n  name,\n  password: digest\n}",
        "digest = sha256(raw)\npassword = digest",
        "def login(name, word):\n    password = word",
        "email: valid\npassword: required",
        "Password: incorrect",
        "Password: must have eight letters",
        "labels = {password: 'Passwort'}",
    ],
)
def test_a_word_after_password_may_be_code_or_a_report(text):
    assert masked_in_a_prompt(text) == text


def test_a_quoted_passphrase_is_masked_whole():
    assert masked_in_a_prompt('KEY_PASSPHRASE="maple tree by the door"') == 'KEY_PASSPHRASE="§"'


@pytest.mark.parametrize("between", ["\n", "\r\n", "\n    ", "\n    12\t", " ", "\\n"])
@pytest.mark.parametrize("kind", ["RSA PRIVATE KEY", "PGP PRIVATE KEY BLOCK"])
def test_a_private_key_is_masked_to_its_last_line(between, kind):
    start, end = f"-----BEGIN {kind}-----", f"-----END {kind}-----"
    masked = masked_in_a_prompt(between.join([start, RANDOM * 3, RANDOM * 3, "Zq07Lm==", end]))
    assert "Zq07" not in masked and masked.startswith(start) and masked.endswith(end)


def test_a_password_in_our_own_command_line():
    assert keys_in_command(["sshpass", "-p", "Maple&tree 7", "mysql", f"-p{TYPED}", "app"]) == ["Maple&tree 7", TYPED]


def test_a_key_may_be_called_an_app_s_id_in_a_url():
    assert [found.value for found in in_url(f"https://weather.test/now?q=Oslo&appid={RANDOM}&v=2")] == [RANDOM]
