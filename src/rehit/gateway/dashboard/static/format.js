const NONE = "–";
const known = (write) => (value) => (value == null ? NONE : write(value));
const digits = (value, count) => value.toLocaleString("en", { maximumSignificantDigits: count });

export const whole = known((value) => Math.round(value).toLocaleString("en"));
export const compact = known((value) =>
  Math.abs(value) < 10_000 ? whole(value) : value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 }),
);
export const percent = known((share) => `${(share * 100).toFixed(1)}%`);
export const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;

/** List prices are in dollars. Those in rehit.toml may be in any currency, and so get no sign. */
export const currency = { sign: "" };

export const money = known((amount) => {
  if (amount < 0) return `−${money(-amount)}`;
  if (amount > 0 && amount < 0.0001) return `< ${currency.sign}0.0001`;
  if (amount > 0 && amount < 0.1) return currency.sign + digits(amount, 2);
  return currency.sign + amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
});

function scaled(value, units) {
  const [unit, size] = units.findLast(([, size]) => Math.abs(value) >= size) ?? units[0];
  return `${digits(value / size, 3)} ${unit}`;
}

export const size = known((bytes) => scaled(bytes, [["B", 1], ["KB", 1e3], ["MB", 1e6], ["GB", 1e9], ["TB", 1e12]]));
export const duration = known((seconds) =>
  seconds ? scaled(seconds, [["µs", 1e-6], ["ms", 1e-3], ["s", 1], ["min", 60], ["h", 3600], ["d", 86400]]) : "0 s",
);
export const milliseconds = known((value) => duration(value / 1000));

export function age(seconds) {
  const [unit, length] = [["min", 60], ["h", 3600], ["d", 86400]].findLast(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.max(Math.floor(seconds / length), 0)} ${unit}`;
}
