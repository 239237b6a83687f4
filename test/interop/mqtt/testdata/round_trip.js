// Publishes at each QoS with MQTT.js, and prints what the subscription brings back.
// Usage: round_trip.js URL LEVEL TOPIC
const { once } = require("node:events");
const mqtt = require("mqtt");

/**
 * @param {string} url
 * @param {3 | 4 | 5} level
 * @param {string} topic
 */
async function main(url, level, topic) {
  const client = await mqtt.connectAsync(url.replace("tcp:", "mqtt:"), {
    protocolVersion: level,
    protocolId: level === 3 ? "MQIsdp" : "MQTT",
    reconnectPeriod: 0,
  });
  await client.subscribeAsync(topic, { qos: 2 });
  const properties = level === 5 ? { userProperties: { unit: "bar" } } : undefined;
  for (const qos of /** @type {const} */ ([0, 1, 2])) {
    // @ts-expect-error: the client is an EventEmitter, though its types do not say so
    const arrival = once(client, "message");
    await client.publishAsync(topic, `reading-${qos}`, { qos, properties });
    const [, payload, packet] = await arrival;
    const pairs = Object.entries(packet.properties?.userProperties ?? {}).map((pair) => pair.join(":"));
    console.log([packet.qos, payload, ...pairs].join(" "));
  }
  await client.endAsync();
}

main(process.argv[2], /** @type {3 | 4 | 5} */ (Number(process.argv[3])), process.argv[4]);
