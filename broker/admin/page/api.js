/**
 * The parts of the gateway's answers that the page uses.
 * @typedef {{group: string, label: string, state: string, text: string, details: string[]}} Answer
 * @typedef {{state: string, text: string, findings: {state: string, text: string}[]}} Health
 * @typedef {{process: {node: string}, health: Health, answers: Answer[]}} Status
 * @typedef {{seconds_ago: number, stored_per_second: number, backlog: number,
 *   delivered_per_second: number, sent_bytes_per_second: number}} Point
 * @typedef {{leader: number, replicas: number[], isr: number[]}} Placement
 * @typedef {{start: number, end: number, bytes: number, placement?: Placement}} Partition
 * @typedef {{group: string, members: number, lag: number, partition_lags: number[]}} Reader
 * @typedef {{name: string, records: number, bytes: number, partitions: Partition[], groups: Reader[]}} Topic
 * @typedef {{topics: Topic[], omitted_readers: number, groups_elsewhere?: boolean}} Topics
 * @typedef {{text: string, hex?: boolean, cut?: boolean, bytes: number} | null} Excerpt
 * @typedef {{partition: number, offset: number, timestamp: number, key: Excerpt, value: Excerpt,
 *   headers: {key: Excerpt, value: Excerpt}[], omitted_headers?: number}} StoredRecord
 */

const patienceMs = 15_000;

/**
 * @template Result
 * @param {string} path relative to the page, which a proxy may serve under a prefix
 * @returns {Promise<Result>}
 */
async function get(path) {
  const url = new URL(path, location.href);
  url.username = url.password = ""; // fetch refuses them, and the browser has them already
  const response = await fetch(url, { signal: AbortSignal.timeout(patienceMs) });
  if (!response.ok) throw new Error((await response.text()).trim().slice(0, 300) || response.statusText);
  return response.json();
}

/** @returns {Promise<Status>} */
export function getStatus() {
  return get("api/status");
}

/**
 * @param {string} span
 * @returns {Promise<{points: Point[]}>}
 */
export function getHistory(span) {
  return get(`api/history?span=${span}`);
}

/** @returns {Promise<Topics>} */
export function getTopics() {
  return get("api/topics");
}

/**
 * @param {string} topic
 * @param {string} partition empty for all
 * @returns {Promise<{records: StoredRecord[]}>}
 */
export function getRecords(topic, partition) {
  return get(`api/topics/${encodeURIComponent(topic)}/records${partition && `?partition=${partition}`}`);
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
