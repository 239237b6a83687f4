/**
 * @param {number} n
 * @returns {string}
 */
export function number(n) {
  return n.toLocaleString("en", n < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });
}

/**
 * @param {number} n
 * @param {string} noun
 * @returns {string}
 */
export function counted(n, noun) {
  return `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
}

/**
 * @param {number} bytes
 * @returns {string}
 */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : 1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * @param {number} seconds
 * @returns {string}
 */
export function ago(seconds) {
  if (seconds < 1) return "now";
  if (seconds < 100) return `${Math.round(seconds)}s ago`;
  if (seconds < 6000) return `${Math.round(seconds / 60)}m ago`;
  return `${number(seconds / 3600)}h ago`;
}

/**
 * A device may send any number as a time.
 * @param {number} milliseconds
 * @returns {string}
 */
export function timestamp(milliseconds) {
  const date = new Date(milliseconds);
  return milliseconds < 0 || Number.isNaN(date.getTime()) ? `time ${milliseconds}` : date.toISOString();
}

/**
 * Keeps a line from breaking between a number and its unit.
 * @param {string} text
 * @returns {string}
 */
export function unbroken(text) {
  return text.replace(/(\d[dhm]?) (?=([KMGT]iB|B|\d+[hms])\b|records\/)/g, "$1\u00a0");
}
