// The settings that `run` gives the probe, and the file through which the probe reports to it.
'use strict';

const { createHash, randomBytes } = require('node:crypto'); // before `ids.cjs` starts to watch it
const { closeSync, constants, openSync, writeSync } = require('node:fs');

const FOLDER = process.env.RATATOSKR_PROBE_FOLDER;
const PROXY = { host: '127.0.0.1', port: Number(process.env.RATATOSKR_PROBE_PORT) };
const LOGIN = process.env.RATATOSKR_PROBE_LOGIN;
const IS_SEALED = Boolean(process.env.RATATOSKR_PROBE_SEALED); // this is a rerun
const { now } = Date; // the program may install a fake clock later

/** Makes a function return undefined where it would have thrown. */
function neverFails(action) {
  return (...args) => {
    try {
      return action(...args);
    } catch {
      return undefined;
    }
  };
}

function encoded(kind, fields) {
  return JSON.stringify({ k: kind, ...fields }, (_, value) => (typeof value === 'string' ? value.toWellFormed() : value));
}

const report = neverFails((kind, fields) => {
  const descriptor = openSync(`${FOLDER}/reports`, constants.O_WRONLY | constants.O_APPEND);
  try {
    writeSync(descriptor, `${encoded(kind, fields)}\n`);
  } finally {
    closeSync(descriptor);
  }
});

/** Reports text that may hold a credential. It has not been masked yet, so it must not be readable on the disk. */
function reportEncrypted(kind, fields) {
  const nonce = randomBytes(16).toString('hex');
  const plain = Buffer.from(encoded(kind, fields));
  const stream = createHash('shake256', { outputLength: plain.length }).update(LOGIN + nonce).digest();
  report('encrypted', { nonce, data: plain.map((byte, at) => byte ^ stream[at]).toString('hex') });
}

/** The process, the time, and the pytest test that started this process. */
function circumstances() {
  const test = (process.env.PYTEST_CURRENT_TEST ?? '').replace(/ \(\w+\)$/, '');
  return { process: process.pid, time: (now() + 1) * 1000, test }; // rounded up, so as not to precede its cause
}

module.exports = { FOLDER, IS_SEALED, LOGIN, PROXY, circumstances, neverFails, report, reportEncrypted };
