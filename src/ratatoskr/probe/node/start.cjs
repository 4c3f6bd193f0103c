// Starts each part of the probe, and looks after the variables of this process and its children.
'use strict';

const { FOLDER, neverFails } = require('./reports.cjs');

require('./connections.cjs').bringToProxy();
require('./stacks.cjs').followStreams();
require('./exceptions.cjs').watch();

// `run` points base-URL variables at the proxy, for programs without a probe. This one can have the real ones.
const baseUrls = (process.env.RATATOSKR_PROBE_URLS ?? '').split('\n').filter(Boolean).map((line) => line.split('\t'));
for (const [name, redirected, real] of baseUrls) {
  if (process.env[name] === redirected) process.env[name] = real;
}

// A child may be a compiled program, which needs the redirected URLs.
const redirectChild = neverFails((pairs) => {
  if (!pairs.includes(`RATATOSKR_PROBE_FOLDER=${FOLDER}`)) return;
  for (const [name, redirected, real] of baseUrls) {
    const at = pairs.indexOf(`${name}=${real}`);
    if (at >= 0) pairs[at] = `${name}=${redirected}`;
  }
});

if (baseUrls.length) {
  const { prototype } = require('node:child_process').ChildProcess;
  const original = prototype.spawn;
  prototype.spawn = function spawn(options) {
    redirectChild(options?.envPairs);
    return original.call(this, options);
  };
}
