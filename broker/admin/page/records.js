/** @import {Excerpt, StoredRecord, Topic} from "./api.js" */
import { getRecords, reason } from "./api.js";
import { element, fill, find, visible } from "./dom.js";
import { counted, size, timestamp } from "./format.js";

const dialog = find("peek", HTMLDialogElement);
const list = find("records", HTMLElement);
const partition = find("peek-partition", HTMLSelectElement);

let topicName = "";
let requests = 0;

/**
 * @param {Excerpt} field
 * @returns {string}
 */
function text(field) {
  if (!field) return "(null)";
  if (field.bytes === 0) return "(empty)";
  const shown = field.hex ? `hex ${field.text.replace(/..(?=.)/g, "$& ")}` : visible(field.text);
  return field.cut ? `${shown}… (${size(field.bytes)} in all)` : shown;
}

/**
 * @param {StoredRecord} record
 * @returns {HTMLElement}
 */
function recordItem(record) {
  const headers = record.headers.map(({ key, value }) => `${text(key)}: ${text(value)}`);
  if (record.omitted_headers) headers.push(`and ${counted(record.omitted_headers, "more header")}`);
  return element(
    "li",
    "",
    element("p", "faint", `partition ${record.partition} · offset ${record.offset} · ${timestamp(record.timestamp)}`),
    element("p", "", element("b", "", record.key ? text(record.key) : "(no key)")),
    element("pre", "", text(record.value)),
    element("p", "faint", headers.join(" · ")),
  );
}

/** @returns {Promise<void>} */
async function load() {
  const request = ++requests;
  const items = await getRecords(topicName, partition.value).then(
    ({ records }) => (records.length > 0 ? records.map(recordItem) : [element("li", "faint", "There are no records.")]),
    (error) => [element("li", "problem", element("p", "figure", reason(error)))],
  );
  if (request === requests) fill(list, ...items);
}

/**
 * Opens a topic's latest records.
 * @param {Topic} topic
 * @returns {Promise<void>}
 */
export function peek(topic) {
  topicName = topic.name;
  fill(find("peek-title", HTMLElement), topic.name);
  partition.replaceChildren(
    new Option("All partitions", ""),
    ...topic.partitions.map((_, i) => new Option(`Partition ${i}`, String(i))),
  );
  fill(list, element("li", "faint", "Reading…"));
  dialog.showModal();
  return load();
}

partition.addEventListener("change", load);
find("peek-refresh", HTMLElement).addEventListener("click", load);
find("peek-close", HTMLElement).addEventListener("click", () => dialog.close());
