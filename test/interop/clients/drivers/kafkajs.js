// Drives kafkajs. drivers_test.go describes the commands.
const fs = require("node:fs");
const { Kafka, CompressionCodecs, CompressionTypes, Partitioners, logLevel } = require("kafkajs");
const lz4 = require("lz4-napi");
const zstd = require("@bokuweb/zstd-wasm");

// Only gzip is built in. The others are plugged in, as its manual describes.
// @ts-expect-error: the package has no types
CompressionCodecs[CompressionTypes.Snappy] = require("kafkajs-snappy");
CompressionCodecs[CompressionTypes.LZ4] = () => ({
  compress: (/** @type {{buffer: Buffer}} */ encoder) => lz4.compressFrame(encoder.buffer),
  decompress: (/** @type {Buffer} */ buffer) => lz4.decompressFrame(buffer),
});
CompressionCodecs[CompressionTypes.ZSTD] = () => ({
  compress: async (/** @type {{buffer: Buffer}} */ encoder) => Buffer.from(zstd.compress(encoder.buffer, 3)),
  decompress: async (/** @type {Buffer} */ buffer) => Buffer.from(zstd.decompress(buffer)),
});
const codecs = ["none", "gzip", "snappy", "lz4", "zstd"]; // by their number in the protocol

/**
 * @param {Kafka} kafka
 * @param {string} topic
 */
async function produce(kafka, topic) {
  const lines = fs
    .readFileSync(0, "utf8")
    .trim()
    .split("\n")
    .map((line) => line.split(" "));
  const producer = kafka.producer({ createPartitioner: Partitioners.DefaultPartitioner });
  await producer.connect();
  for (const [compression, name] of codecs.entries()) {
    const messages = lines.filter(([codec]) => codec === name).map(([, key, value]) => ({ key, value }));
    if (messages.length > 0) await producer.send({ topic, compression, messages });
  }
  await producer.disconnect();
}

/**
 * @param {Kafka} kafka
 * @param {string} topic
 * @param {string} groupId
 */
async function consume(kafka, topic, groupId) {
  const consumer = kafka.consumer({ groupId, sessionTimeout: 6000, heartbeatInterval: 500, maxWaitTimeInMs: 500 });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    eachMessage: async ({ partition, message }) => {
      console.log(`${partition} ${message.offset} ${message.key} ${message.value}`);
    },
  });
}

const [command, broker, ...args] = process.argv.slice(2);
const { CA_FILE, SASL_MECHANISM, SASL_USERNAME, SASL_PASSWORD } = /** @type {Record<string, string>} */ (process.env);
const login = SASL_MECHANISM && {
  ssl: { ca: fs.readFileSync(CA_FILE) },
  sasl: { mechanism: /** @type {"plain"} */ (SASL_MECHANISM.toLowerCase()), username: SASL_USERNAME, password: SASL_PASSWORD },
};
const kafka = new Kafka({
  ...login,
  brokers: [broker],
  connectionTimeout: 30000,
  logLevel: logLevel.WARN,
  logCreator:
    () =>
    ({ log }) =>
      console.error(JSON.stringify(log)),
});
/** @type {Record<string, (kafka: Kafka, ...args: string[]) => Promise<void>>} */
const commands = { produce, consume };
zstd.init().then(() => commands[command](kafka, ...args));
