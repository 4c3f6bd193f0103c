// Finds the frames of the program's own code that led to the present moment.
//
// V8's stack reaches back through every `await`. But a function such as the Vercel AI SDK's `streamText` returns at
// once, and sends its request from a chain of promises that nobody awaits. Taking a stack for every promise would
// double the program's time. Such a function makes a TransformStream before it returns, so a stack is taken only then,
// and is kept as the origin of the work that follows.
'use strict';

const { isAbsolute } = require('node:path');
const { neverFails } = require('./reports.cjs');

const MOST_FRAMES = 16;
const REQUEST_DEPTH = 64; // fetch alone takes about twenty
const STREAM_DEPTH = 12;
const NAMED_FRAME = /^\s+at (?:async )?(.*?) \((.+):(\d+):\d+\)$/;
const BARE_FRAME = /^\s+at (?:async )?()(.+):(\d+):\d+$/;

// This AsyncLocalStorage slows every promise, so it starts only with the program's first stream. It cannot wait for a
// second one: the promises that were made before it started would take that one's origin for their own.
let origins;

/** The frames in the text of a stack, innermost first. The text, unlike V8's own objects, follows source maps. */
function parseStack(text) {
  const frames = [];
  for (const line of text.split('\n')) {
    const found = NAMED_FRAME.exec(line) ?? BARE_FRAME.exec(line);
    if (!found) continue;
    const file = found[2].startsWith('file:') ? require('node:url').fileURLToPath(found[2]) : found[2];
    if (file.startsWith(__dirname)) continue;
    const library = !isAbsolute(file) || /[\\/]node_modules[\\/]/.test(file);
    frames.push({ file, line: Number(found[3]), function: found[1].replace(/^Object\./, ''), library });
  }
  return frames;
}

const tryCurrentStack = neverFails((depth) => {
  const holder = {};
  const usualDepth = Error.stackTraceLimit;
  Error.stackTraceLimit = depth;
  Error.captureStackTrace(holder, tryCurrentStack);
  Error.stackTraceLimit = usualDepth;
  return parseStack(holder.stack);
});

function currentStack(depth = REQUEST_DEPTH) {
  return tryCurrentStack(depth) ?? [];
}

function ownAmong(stack) {
  return stack.filter((frame) => !frame.library).slice(0, MOST_FRAMES);
}

/** The program's frames in a stack or, if it has none, those of its origin. */
function ownFrames(stack = currentStack()) {
  const own = ownAmong(stack);
  return own.length ? own : (origins?.getStore() ?? []);
}

const keepOrigin = neverFails(() => {
  const own = ownAmong(currentStack(STREAM_DEPTH));
  if (!own.length) return;
  origins ??= new (require('node:async_hooks').AsyncLocalStorage)();
  origins.enterWith(own);
});

function followStreams() {
  // Node loads the class when it is first read, which most programs never do.
  const usual = Object.getOwnPropertyDescriptor(globalThis, 'TransformStream');
  const set = (value) => {
    Object.defineProperty(globalThis, 'TransformStream', { value, writable: true, configurable: true });
  };
  const get = () => {
    const watched = new Proxy(usual.value ?? usual.get.call(globalThis), {
      construct(...details) {
        keepOrigin();
        return Reflect.construct(...details);
      },
    });
    set(watched);
    return watched;
  };
  if (usual) Object.defineProperty(globalThis, 'TransformStream', { get, set, configurable: true });
}

module.exports = { currentStack, followStreams, ownFrames, parseStack };
