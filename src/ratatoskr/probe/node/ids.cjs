// Reports a short digest of each random id that the program generates. `../ids.py` says why.
'use strict';

const { neverFails, report } = require('./reports.cjs');

const DIGESTED = 8; // characters
const MOST_IDS = 20000;
const LONGEST_ID = 64; // in bytes

let reported = 0;

function digest(text) {
  return [...text.slice(0, DIGESTED).toLowerCase()].reduce((sum, one) => (sum * 131 + one.codePointAt(0)) % 16777213, 0);
}

function note(text) {
  if (text.length >= DIGESTED && ++reported <= MOST_IDS) {
    report('id', { digest: digest(text), is_last: reported === MOST_IDS });
  }
}

function noteBytes(view) {
  if (!ArrayBuffer.isView(view) || view.byteLength > LONGEST_ID) return;
  const bytes = Buffer.from(view.buffer, view.byteOffset, view.byteLength);
  note(bytes.toString('hex'));
  note(bytes.toString('base64url'));
}

/** Calls `take` with the result of each call of a function, and with the call's arguments and its `this`. */
function watchResults(owner, name, take) {
  const takeSafely = neverFails(take);
  owner[name] = new Proxy(owner[name], {
    apply(original, self, args) {
      const result = Reflect.apply(original, self, args);
      takeSafely(result, args, self);
      return result;
    },
  });
}

function watch() {
  const crypto = require('node:crypto');
  const webCrypto = Object.getPrototypeOf(crypto.webcrypto);
  watchResults(crypto, 'randomUUID', note);
  watchResults(webCrypto, 'randomUUID', note);
  watchResults(crypto, 'randomBytes', noteBytes);
  watchResults(webCrypto, 'getRandomValues', noteBytes);
  // The usual id without a library is `Math.random().toString(36).slice(2)`.
  watchResults(Number.prototype, 'toString', (text, [radix]) => radix > 10 && text.startsWith('0.') && note(text.slice(2)));
}

module.exports = { watch };
