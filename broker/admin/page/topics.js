/** @import {Partition, Topic, Topics} from "./api.js" */
import { element, fill, find, visible } from "./dom.js";
import { counted, number, size } from "./format.js";
import { peek } from "./records.js";

/**
 * @param {Partition} partition
 * @returns {boolean}
 */
function ailing({ placement }) {
  return placement !== undefined && (placement.leader < 0 || placement.isr.length < placement.replicas.length);
}

/**
 * @param {Topic} topic
 * @returns {HTMLElement}
 */
function partitionTable(topic) {
  const placed = topic.partitions.some((partition) => partition.placement) ? ["Leader", "Replicas", "In sync"] : [];
  const headings = ["Partition", ...placed, "Start", "End", "Size", ...topic.groups.map((g) => `Lag of ${visible(g.group)}`)];
  const rows = topic.partitions.map((partition, i) => {
    const { placement: p, start, end, bytes } = partition;
    const nodes = p ? [p.leader < 0 ? "none" : String(p.leader), p.replicas.join(", "), p.isr.join(", ")] : [];
    const lags = topic.groups.map((group) => group.partition_lags[i] ?? -1).map((lag) => (lag < 0 ? "–" : number(lag)));
    const cells = [String(i), ...nodes, number(start), number(end), size(bytes), ...lags];
    return element("tr", ailing(partition) ? "problem" : "", ...cells.map((cell) => element("td", "", cell)));
  });
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  return element("table", "", element("thead", "", head), element("tbody", "", ...rows));
}

/** A topic's row, which stays open across refreshes. */
class TopicRow {
  #summary = element("summary", "");
  #body = element("div", "");

  /** @param {Topic} topic */
  constructor(topic) {
    this.topic = topic;
    const button = element("button", "", "Latest records");
    button.addEventListener("click", () => peek(this.topic));
    this.root = element("details", "", this.#summary, this.#body, button);
    this.root.addEventListener("toggle", () => this.show(this.topic));
  }

  /**
   * @param {Topic} topic
   * @returns {void}
   */
  show(topic) {
    this.topic = topic;
    const facts = [counted(topic.partitions.length, "partition"), counted(topic.records, "record"), size(topic.bytes)];
    if (topic.groups.length > 0) {
      facts.push(`${counted(topic.groups.length, "group")}, lag up to ${number(Math.max(...topic.groups.map((g) => g.lag)))}`);
    }
    const unwell = topic.partitions.filter(ailing).length;
    if (unwell > 0) facts.push(`${number(unwell)} under-replicated or without a leader`);
    fill(this.#summary, element("b", "", topic.name), " ", element("span", "faint", facts.join(" · ")));
    if (!this.root.open) return;
    const groups = topic.groups.map((g) =>
      element("li", "", `${visible(g.group)}: lag ${number(g.lag)}${g.members > 0 ? `, ${counted(g.members, "member")}` : ""}`),
    );
    fill(this.#body, element("div", "scroll", partitionTable(topic)), element("ul", "faint", ...groups));
  }
}

/** @type {Map<string, TopicRow>} */
let rows = new Map();

/**
 * @param {Topics} all
 * @returns {void}
 */
export function showTopics({ topics, omitted_readers: omitted, groups_elsewhere: elsewhere }) {
  const same = topics.length === rows.size && topics.every((topic) => rows.has(topic.name));
  rows = new Map(topics.map((topic) => [topic.name, rows.get(topic.name) ?? new TopicRow(topic)]));
  for (const topic of topics) rows.get(topic.name)?.show(topic);
  if (!same) find("topics", HTMLElement).replaceChildren(...[...rows.values()].map((row) => row.root));
  let note = "";
  if (topics.length === 0) note = "There are none yet.";
  else if (elsewhere) note = "The groups' lag is shown by the node that coordinates them.";
  else if (omitted > 0) note = "Some groups are left out; ferry groups has them all.";
  fill(find("topics-note", HTMLElement), note);
}
