"""The probe in Node."""

import shutil
import subprocess

import pytest

from ratatoskr.server.net.dialing import Address
from ratatoskr.server.proxy.forward import DIRECT


@pytest.fixture(scope="module", autouse=True)
def node():
    version = shutil.which("node") and subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])
    if int(version or 0) < 20:
        pytest.skip("Node 20 or later is not installed")


def test_every_client_is_recorded_unchanged_with_its_line(program):
    source = """
        import http from 'node:http'; import https from 'node:https'; import tls from 'node:tls';
        const { URL, TLS_URL } = process.env;
        const read = (request) => new Promise((done) => request.on('response', (r) => r.on('end', done).resume()));
        await (await fetch(URL + '/a')).text();
        await (await fetch(URL + '/b')).text();
        await (await fetch(TLS_URL + '/c')).text();
        await read(http.get(URL + '/d'));
        await read(http.get(URL + '/e'));
        await read(https.get(TLS_URL + '/f'));
        await read(https.get(TLS_URL + '/g'));
        const createConnection = (options) => tls.connect({ ...options, path: undefined });  // as `ws` does
        await read(https.get(TLS_URL + '/h', { createConnection }));
    """
    program.run(source, "app.mjs")
    assert (program.stderr, len(program.requests), len(program.heads)) == ("", 8, 8)
    assert all(f"'{request.url[-2:]}'" in program.line_of(request) for request in program.requests)
    assert not [name for head in program.heads for name in head if name.lower().startswith(("ratatoskr", "proxy"))]


def test_a_closed_port_is_refused(program):
    source = """
        const url = `http://127.0.0.1:${process.env.CLOSED}`;
        fetch(url).catch((error) => console.log(error.cause.code));
        require('http').get(url).on('error', (error) => console.log(error.code));
    """
    assert program.run(source, "app.cjs").split() == ["ECONNREFUSED"] * 2


def test_a_request_that_is_given_up_while_connecting_leaves_nothing_open(program):
    source = "require('http').get(process.env.URL).on('error', (error) => console.log(error.code)).destroy();"
    assert (program.run(source, "app.cjs"), program.heads) == ("ECONNRESET\n", [])


def test_a_database_is_reached_directly_and_listed(program, database):
    source = f"""
        const socket = require('net').connect({database}, '127.0.0.1');
        socket.on('data', (data) => console.log(String(data), socket.remotePort));
    """
    assert program.run(source, "app.cjs") == f"ready {database}\n"
    assert (Address("127.0.0.1", database), DIRECT) in program.proxy.routes.passed


def test_a_client_with_a_ca_of_its_own_is_passed_on_unread(program):
    source = """
        const ca = require('fs').readFileSync('ca.pem');
        require('https').get(process.env.TLS_URL, { ca }, (response) => response.pipe(process.stdout));
    """
    assert (program.run(source, "app.cjs"), program.requests) == ("oak", [])


def test_a_request_that_nobody_awaits_has_the_line_that_made_its_stream(program):
    (program.folder / "node_modules").mkdir()
    (program.folder / "node_modules" / "sdk.js").write_text(
        "exports.stream = (url) => { new TransformStream(); setTimeout(() => fetch(url).then((r) => r.text())); };"
    )
    source = """
        const { stream } = require('sdk');
        stream(process.env.URL + '/a');
        stream(process.env.URL + '/b');
    """
    program.run(source, "app.cjs")
    assert [f"'{request.url[-2:]}'" in program.line_of(request) for request in program.requests] == [True, True]


def test_work_that_has_begun_keeps_its_line_when_another_line_makes_a_stream(program):
    (program.folder / "node_modules").mkdir()
    (program.folder / "node_modules" / "sdk.js").write_text(
        """exports.stream = (url) => {
            new TransformStream();
            (async () => (await fetch(await url)).text())();
            return { get text() { return new TransformStream(); } };
        };"""
    )
    source = """
        import { stream } from './node_modules/sdk.js';
        const first = stream(process.env.URL + '/a');
        first.text;
        const second = stream(process.env.URL + '/b');
        second.text;
    """
    program.run(source, "app.mjs")
    assert [f"'{request.url[-2:]}'" in program.line_of(request) for request in program.requests] == [True, True]


def test_exceptions_are_recorded_once_each_and_the_crash_still_ends_the_program(program):
    source = """
        const tool = async (user) => user.cart.items;
        await tool({}).catch((error) => error instanceof Error);
        process.once('unhandledRejection', () => {});
        Promise.reject(new RangeError('nobody waits'));
        await new Promise(setImmediate);
        class Refusal extends Error {}
        console.log(new Date() instanceof Error, Object.create(Error.prototype) instanceof Refusal);
        try { throw new Refusal('no'); } catch (error) { if (error instanceof Refusal) throw error; }
    """
    assert program.run(source, "app.mjs") == "false false\n" and "Refusal" in program.stderr
    found = [(raised.type, raised.caught) for raised in program.exceptions]
    assert found == [("TypeError", True), ("RangeError", False), ("Refusal", False)]
    assert "user.cart.items" in program.line_of(program.exceptions[0])


def test_the_users_options_and_base_url_are_kept(program, monkeypatch):
    monkeypatch.setenv("NODE_OPTIONS", "--title=mine")
    monkeypatch.setenv("OPENAI_BASE_URL", program.tls_url)
    source = """
        console.log(process.title, process.env.OPENAI_BASE_URL);
        require('child_process').exec('echo $OPENAI_BASE_URL').stdout.pipe(process.stdout);
    """
    printed = program.run(source, "app.cjs").split()
    assert printed == ["mine", program.tls_url, program.proxy.variables["OPENAI_BASE_URL"]]
