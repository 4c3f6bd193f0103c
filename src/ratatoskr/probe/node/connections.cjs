// Brings HTTP and WebSocket clients to the proxy, and reports which code sends each request.
//
// Every client ends up in `net.Socket.prototype.connect`. If it came there from `http`, `https` or undici (which is
// what `fetch` uses), the probe first opens a tunnel through the proxy. A TLS socket cannot be handed a connection
// that is already open, so the client's socket connects to a port in this process, which relays to the tunnel. Any
// other caller, such as a database driver, connects as it always did. In a rerun it gets a tunnel too, so that the
// proxy can stop it if it turns out to speak HTTP.
'use strict';

const channels = require('node:diagnostics_channel');
const net = require('node:net');
const { Agent } = require('node:http');
const { requestWasSent } = require('./exceptions.cjs');
const { IS_SEALED, LOGIN, PROXY, circumstances, neverFails, report } = require('./reports.cjs');
const { currentStack, ownFrames } = require('./stacks.cjs');

const HAS_OUR_CA = process.env.NODE_EXTRA_CA_CERTS === process.env.RATATOSKR_PROBE_BUNDLE; // Node reads it at start
const ERROR_CODES = { refused: 'ECONNREFUSED', timeout: 'ETIMEDOUT', 'unknown-host': 'ENOTFOUND' };
const CALLER_DEPTH = 8;
const MOST_DIRECT = 100;

const usualConnect = net.Socket.prototype.connect;
const tunnelPorts = new WeakMap(); // for a client's socket, the port by which the proxy knows it
const reachedDirectly = new Set();
let undiciIsConnecting = false;

/** Says which code sends the next request on this socket. */
const reportRequest = neverFails((socket, frames) => {
  if (socket.connecting) {
    socket.prependOnceListener('connect', () => reportRequest(socket, frames));
    return;
  }
  const port = socket.remotePort === PROXY.port ? socket.localPort : tunnelPorts.get(socket);
  if (port) report('request', { port, frames, ...circumstances() });
  requestWasSent();
});

/** Says that something went around the proxy, so that it is listed. */
const reportDirect = neverFails((socket) => {
  const { remoteAddress: host, remotePort: port } = socket;
  if (!port || port === PROXY.port || reachedDirectly.size >= MOST_DIRECT) return;
  if (!reachedDirectly.has(`${host} ${port}`)) report('direct', { host, port });
  reachedDirectly.add(`${host} ${port}`);
});

/** Says whether a TLS client will accept the run's certificate. */
const reportTrust = neverFails((port, options) => {
  const hasOwnCertificates = ['ca', 'cert', 'pfx', 'secureContext'].some((name) => options[name]);
  const mayPin = options.checkServerIdentity !== require('node:tls').checkServerIdentity;
  const expectsAnotherName = options.servername && options.servername !== options.host;
  if (hasOwnCertificates || mayPin || expectsAnotherName) report('trust', { port, trusts: false });
  // A client that lets TLS verify nothing may well check the certificate by itself.
  else if (options.rejectUnauthorized !== false) report('trust', { port, trusts: HAS_OUR_CA });
});

/** The error that connecting to the server would have given. */
function connectionError(answer, { host, port }) {
  const code = ERROR_CODES[/^ratatoskr-failure: (.*)$/im.exec(answer)?.[1]] ?? 'EHOSTUNREACH';
  if (code === 'ENOTFOUND') {
    return Object.assign(new Error(`getaddrinfo ${code} ${host}`), { code, syscall: 'getaddrinfo', hostname: host });
  }
  const errno = -require('node:os').constants.errno[code];
  const details = { errno, code, syscall: 'connect', address: host, port };
  return Object.assign(new Error(`connect ${code} ${host}:${port}`), details);
}

function divert(socket, options, protocol = 'http') {
  const server = { host: options.host ?? 'localhost', port: Number(options.port) };
  const target = `${server.host.includes(':') ? `[${server.host}]` : server.host}:${server.port}`;
  const tunnel = new net.Socket({ allowHalfOpen: true });
  const abandon = () => tunnel.destroy();
  let answer = '';
  let isProxyThere = false;

  const onAnswer = (data) => {
    answer += data.toString('latin1');
    if (!answer.includes('\r\n\r\n')) return;
    tunnel.off('data', onAnswer).off('close', onFailure).pause();
    if (!answer.startsWith('HTTP/1.1 200')) {
      socket.destroy(connectionError(answer, server));
      return;
    }
    const greeting = answer.slice(answer.indexOf('\r\n\r\n') + 4); // in some protocols the server speaks first
    if (greeting) tunnel.unshift(Buffer.from(greeting, 'latin1'));
    tunnelPorts.set(socket, tunnel.localPort);
    if (socket.encrypted) reportTrust(tunnel.localPort, options);
    connectThroughRelay(socket, options, tunnel, () => socket.off('close', abandon));
  };
  const onFailure = () => {
    if (socket.destroyed) return;
    if (isProxyThere || IS_SEALED) socket.destroy(connectionError(answer, server));
    else usualConnect.call(socket, options); // this process has outlived the run
  };

  socket.connecting = true; // so that what the client writes meanwhile is held back
  socket.once('close', abandon);
  tunnel.on('data', onAnswer).on('end', () => answer.startsWith('HTTP/1.1 200') || abandon());
  tunnel.on('close', onFailure).on('error', () => {});
  usualConnect.call(tunnel, { ...PROXY, noDelay: true }, () => {
    isProxyThere = true;
    const lines = [`CONNECT ${target} HTTP/1.1`, `Host: ${target}`, `Proxy-Authorization: ${LOGIN}`];
    tunnel.write([...lines, `Ratatoskr-Probe: ${protocol}`, '\r\n'].join('\r\n'));
  });
}

function connectThroughRelay(socket, options, tunnel, onJoined) {
  const listener = net.createServer({ allowHalfOpen: true, noDelay: true }, (near) => {
    if (near.remotePort !== socket.localPort) {
      near.destroy(); // it is some other process
      return;
    }
    listener.close();
    onJoined();
    for (const [from, to] of [[near, tunnel], [tunnel, near]]) {
      from.unref(); // the client's own socket decides whether the program stays alive
      from.on('error', () => to.destroyed || to.resetAndDestroy()).pipe(to);
    }
    if (tunnel.destroyed) near.resetAndDestroy();
  });
  socket.once('close', () => listener.close());
  listener.on('error', (error) => socket.destroy(error));
  listener.listen({ host: PROXY.host, port: 0, exclusive: true }, () => {
    if (socket.destroyed) return;
    const relay = { host: PROXY.host, port: listener.address().port, localAddress: undefined, localPort: undefined };
    usualConnect.call(socket, { ...options, ...relay });
  });
}

/** Whether these options name a server that the proxy can reach in the client's place. */
function canDivert(options) {
  const port = Number(options?.port);
  // A `lookup` of the program's own may forbid a name, or give it another address.
  if (!(port > 0 && port < 65536) || options.path || (options.lookup && !IS_SEALED)) return false;
  return !(options.host === PROXY.host && port === PROXY.port);
}

/** The options and the listener of `connect`, from any of the forms of its arguments. */
function optionsOf(args) {
  if (Array.isArray(args[0])) return args[0]; // as `net.connect` passes them
  if (typeof args[0] === 'object') return args;
  const host = typeof args[1] === 'string' ? args[1] : undefined;
  return [{ port: args[0], host }, args.find((argument) => typeof argument === 'function')];
}

/** Connects the socket through the proxy and returns true, if an HTTP client is asking or this is a rerun. */
const divertIfHttp = neverFails((socket, args) => {
  const [options, onConnect] = optionsOf(args);
  const isUndici = undiciIsConnecting;
  undiciIsConnecting = false;
  if (!canDivert(options)) return false;
  if (isUndici) {
    divert(socket, options);
  } else {
    const stack = currentStack();
    const callers = stack.slice(0, CALLER_DEPTH);
    const hasAgent = callers.some((frame) => frame.file === 'node:_http_agent');
    const requestAt = callers.findIndex((frame) => frame.function === 'new ClientRequest');
    const isHttp = hasAgent || requestAt >= 0;
    if (!isHttp && !IS_SEALED) return false;
    divert(socket, options, isHttp ? 'http' : 'any');
    if (isHttp && !hasAgent) reportRequest(socket, ownFrames(stack.slice(requestAt))); // `ws` uses no agent
  }
  if (onConnect) socket.once('connect', onConnect);
  return true;
});

function bringToProxy() {
  net.Socket.prototype.connect = function connect(...args) {
    if (divertIfHttp(this, args)) return this;
    this.once('connect', () => reportDirect(this));
    return usualConnect.apply(this, args);
  };

  const usualAddRequest = Agent.prototype.addRequest;
  Agent.prototype.addRequest = function addRequest(request, ...args) {
    const frames = ownFrames();
    request.once?.('socket', (socket) => reportRequest(socket, frames));
    return usualAddRequest.call(this, request, ...args);
  };

  const framesOfRequests = new WeakMap();
  const subscribe = (name, listener) => channels.subscribe(`undici:${name}`, neverFails(listener));
  subscribe('request:create', ({ request }) => framesOfRequests.set(request, ownFrames()));
  subscribe('client:sendHeaders', ({ request, socket }) => reportRequest(socket, framesOfRequests.get(request)));
  subscribe('client:beforeConnect', () => {
    undiciIsConnecting = true;
    Promise.resolve().then(() => (undiciIsConnecting = false)); // a connector of the program's own may not connect
  });
}

module.exports = { bringToProxy };
