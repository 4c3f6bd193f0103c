// Starts each part of the probe, and looks after the variables of this process and its children.
'use strict';

const { FOLDER, neverFails } = require('./reports.cjs');

require('./connections.cjs').bringToProxy();
require('./stacks.cjs').followStreams();
require('./exceptions.cjs').watch();
require('./ids.cjs').watch();
require('./clock.cjs').setBack();

// `run` points base-URL variables at the proxy, for programs without a probe. This one can have the real ones.
const baseUrls = (process.env.RATATOSKR_PROBE_URLS ?? '').split('\n').filter(Boolean).map((line) => line.split('\t'));
for (const [name, redirected, real] of baseUrls) {
  if (process.env[name] === redirected) process.env[name] = real;
}

const inheritedNames = (process.env.RATATOSKR_PROBE_INHERITED ?? '').split(' ').filter((name) => name in process.env);
const inherited = inheritedNames.map((name) => [name, process.env[name]]);
inherited.push(['PYTHONPATH', require('node:path').join(__dirname, '..', 'startup')]);

// A child may be a compiled program, which needs the redirected URLs, or have had its environment cleared.
const prepareChild = neverFails((pairs) => {
  const has = (name) => pairs.some((pair) => pair.startsWith(`${name}=`));
  if (!has('RATATOSKR_PROBE_FOLDER') && !has('HTTPS_PROXY')) {
    pairs.push(...inherited.filter(([name]) => !has(name)).map((pair) => pair.join('=')));
  }
  if (!pairs.includes(`RATATOSKR_PROBE_FOLDER=${FOLDER}`)) return;
  for (const [name, redirected, real] of baseUrls) {
    const at = pairs.indexOf(`${name}=${real}`);
    if (at >= 0) pairs[at] = `${name}=${redirected}`;
  }
});

const { prototype } = require('node:child_process').ChildProcess;
const usualSpawn = prototype.spawn;
prototype.spawn = function spawn(options) {
  prepareChild(options?.envPairs);
  return usualSpawn.call(this, options);
};
