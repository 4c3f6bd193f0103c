// Sets the program's clock back to the time of the recording. Timers and TLS go by other clocks, and do not notice.
'use strict';

function setBack() {
  const behind = Math.round(Number(process.env.RATATOSKR_PROBE_CLOCK_BEHIND || 0) * 1000);
  if (!behind) return;
  const RealDate = Date;
  const realNow = Date.now;
  const now = () => realNow() - behind;
  RealDate.now = now;
  // A proxy shares the real prototype, so `instanceof Date` holds for dates that Node itself makes.
  globalThis.Date = RealDate.prototype.constructor = new Proxy(RealDate, {
    construct: (target, args, newTarget) => Reflect.construct(target, args.length ? args : [now()], newTarget),
    apply: () => new RealDate(now()).toString(),
  });
  if (globalThis.Intl) setBackFormats(Intl.DateTimeFormat.prototype, now);
}

/** A format that is given no date reads the clock itself. */
function setBackFormats(prototype, now) {
  const { get } = Object.getOwnPropertyDescriptor(prototype, 'format');
  const { formatToParts } = prototype;
  Object.defineProperty(prototype, 'format', {
    get() {
      const format = get.call(this);
      return (date = now()) => format(date);
    },
  });
  prototype.formatToParts = function (date = now()) {
    return formatToParts.call(this, date);
  };
}

module.exports = { setBack };
