// Reports exceptions: those that nothing caught, and those of the program's own code that something caught.
//
// Only the debugger is told of every `throw`, and it slows a program too much. But code that catches an error nearly
// always goes on to ask `error instanceof Error`, or turns it into a string. The probe sees both at little cost.
'use strict';

const { isNativeError } = require('node:util').types;
const { circumstances, neverFails, reportEncrypted } = require('./reports.cjs');
const { parseStack } = require('./stacks.cjs');

const MOST_UNCAUGHT = 100; // in one process
const MOST_CAUGHT = 1000;
const MOST_EXAMINED = 200; // between two requests
const MOST_FROM_ONE_PLACE = 3;
const MOST_MESSAGE = 2000;
const MOST_TRACEBACK = 16000;

const counts = { uncaught: 0, caught: 0, examined: 0, byPlace: new Map() };
const examined = new WeakSet();

/** A long text is cut between words, because half of a credential could no longer be recognised and masked. */
function shortened(text, most) {
  return text.length <= most ? text : `${text.slice(0, Math.max(0, text.lastIndexOf(' ', most)))} …`;
}

function framesOf(error) {
  return parseStack(String(error.stack).replace(error.message, '')); // a message may quote another stack
}

function report(error, frames, caught) {
  reportEncrypted('exception', {
    type: String(error.name === 'Error' ? error.constructor.name : error.name),
    message: shortened(String(error.message), MOST_MESSAGE),
    traceback: caught ? '' : shortened(String(error.stack ?? ''), MOST_TRACEBACK),
    frames,
    caught,
    ...circumstances(),
  });
}

const reportUncaught = neverFails((thrown) => {
  if (counts.uncaught++ >= MOST_UNCAUGHT) return;
  if (typeof thrown?.stack === 'string') {
    examined.add(thrown);
    report(thrown, framesOf(thrown), false);
  } else {
    report({ name: typeof thrown, message: String(thrown) }, [], false);
  }
});

/** `run` drops this report if the error is thrown again, and then nothing catches it. */
const examine = neverFails((error) => {
  if (examined.has(error) || counts.examined >= MOST_EXAMINED || counts.caught >= MOST_CAUGHT) return;
  examined.add(error);
  counts.examined++;
  const frames = framesOf(error);
  const thrower = frames.find((frame) => !frame.file.startsWith('node:'));
  if (!thrower || thrower.library) return;
  const place = `${thrower.file}:${thrower.line}`;
  const count = counts.byPlace.get(place) ?? 0;
  if (count >= MOST_FROM_ONE_PLACE) return;
  counts.byPlace.set(place, count + 1);
  counts.caught++;
  report(error, frames.filter((frame) => !frame.library), true);
});

/** A place that has thrown too often may be reported again, since it may now be part of another tool call. */
function requestWasSent() {
  counts.examined = 0;
  counts.byPlace.clear();
}

function watch() {
  process.on('uncaughtExceptionMonitor', reportUncaught);

  // A listener of ours for rejections would keep Node from ending the program. If there is none at all, Node goes on
  // to treat the rejection as an uncaught exception.
  const usualEmit = process.emit;
  process.emit = function emit(event, ...args) {
    if (event === 'unhandledRejection' && process.listenerCount(event)) reportUncaught(args[0]);
    return usualEmit.call(this, event, ...args);
  };

  const usualTest = Function.prototype[Symbol.hasInstance];
  Object.defineProperty(Error, Symbol.hasInstance, {
    configurable: true,
    value(candidate) {
      if (isNativeError(candidate)) examine(candidate);
      return usualTest.call(this, candidate);
    },
  });

  const usualToString = Error.prototype.toString;
  Error.prototype.toString = function toString() {
    if (isNativeError(this)) examine(this);
    return usualToString.call(this);
  };
}

module.exports = { requestWasSent, watch };
