// Starts the probe in Node. `../__init__.py` says how it works. Every version of Node must be able to parse this file.
'use strict';

var isKnown = parseInt(process.versions.node, 10) >= 20 && !process.versions.bun && !process.versions.deno;
if (isKnown && process.env.RATATOSKR_PROBE_FOLDER) {
  try {
    require('./start.cjs');
  } catch (error) {
    // The program carries on without the probe.
  }
}
