// Writing numbers so that they do not mislead.

const LEAST_DIGITS = 3; // filters.py counts on it
const MOST_DIGITS = 12; // beyond this lies the noise of floating point

const rounded = (value, digits) => Number(value.toPrecision(digits));
const isKnown = (value) => typeof value === "number";
const count = (n, noun) => `${n.toLocaleString("en", { maximumFractionDigits: 6 })} ${noun}${n === 1 ? "" : "s"}`;

// A rounded figure never ends in 0, or 0.9996 would pass for exactly 1.
function figure(value, least = LEAST_DIGITS) {
  if (!isKnown(value)) return "–";
  const exact = rounded(value, MOST_DIGITS);
  let digits = Math.min(Math.max(least, Math.floor(Math.log10(Math.abs(value))) + 1), MOST_DIGITS);
  while (rounded(value, digits) !== exact && /0e/.test(value.toExponential(digits - 1))) digits++;
  const shown = rounded(value, digits);
  if (shown && (Math.abs(shown) < 0.001 || Math.abs(shown) >= 1e15)) return shown.toExponential();
  return (shown || 0).toLocaleString("en", { maximumSignificantDigits: MOST_DIGITS });
}

// The fewest digits that tell apart all of `values` that differ.
function digitsFor(values) {
  const distinct = (digits) => new Set(values.filter(isKnown).map((value) => rounded(value, digits))).size;
  const all = distinct(MOST_DIGITS);
  let digits = LEAST_DIGITS;
  while (distinct(digits) < all) digits++;
  return digits;
}

const signed = (value, digits) => (value > 1e-9 ? "+" : "") + figure(isKnown(value) && Math.abs(value) <= 1e-9 ? 0 : value, digits);
const range = (ends, digits, write = figure) => `${write(ends[0], digits)} to ${write(ends[1], digits)}`;

// An evaluation that is older than the counts `failed` and `missing` has only `unscored`.
function lacks(score) {
  const keys = isKnown(score.failed) ? ["failed", "missing"] : ["unscored"];
  return keys.filter((key) => score[key] > 0).map((key) => badge(`${figure(score[key])} ${key}`, "warn"));
}

// A score is {value}, and perhaps interval and the counts of what it lacks.
function scoreText(score, digits = digitsFor([score.value, ...(score.interval ?? [])])) {
  return [h("strong", figure(score.value, digits)), score.interval && ` (95% interval ${range(score.interval, digits)})`, lacks(score)];
}
