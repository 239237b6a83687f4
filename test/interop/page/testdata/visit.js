// Usage: visit.js CHROMIUM HTTP_ADDRESS MQTT_ADDRESS MARKUP. See page_test.go for what the gateway holds.
const assert = require("node:assert/strict");
const mqtt = require("mqtt");
const { chromium } = require("playwright-core");

const [executablePath, httpAddress, mqttAddress, markup] = process.argv.slice(2);
const origin = `http://${httpAddress}`;

/** @typedef {import("playwright-core").Page} Page */

/**
 * @param {Page} page
 * @param {string} selector
 * @param {string} text
 * @returns {Promise<void>} once an element shows the text
 */
function shows(page, selector, text) {
  return page.locator(selector, { hasText: text }).first().waitFor();
}

/**
 * @param {Page} page
 * @param {string} name
 * @returns {Promise<void>}
 */
async function photograph(page, name) {
  const folder = process.env.FERRY_SCREENSHOTS;
  if (folder) await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
}

/**
 * @param {Page} page
 * @returns {Promise<void>}
 */
async function checkAnswers(page) {
  await shows(page, "#findings .problem", "mirror central is down");
  await shows(page, "#verdict.problem", "1 problem");
  await shows(page, "article", "3 records");
  await shows(page, "article", `stray/${markup.replaceAll('"', '\\"')}`);
  await shows(page, "figcaption", "3 records");
  assert.match(await page.title(), /^gw-7: 1 problem/);
}

/**
 * @param {Page} page
 * @returns {Promise<void>}
 */
async function checkTopicsAndRecords(page) {
  const telemetry = page.locator("details", { hasText: "telemetry" });
  await telemetry.locator("summary").click();
  await shows(page, "details li", `${markup}: lag 2`);
  const cells = await telemetry.locator("tbody tr").nth(1).locator("td").allTextContents();
  assert.deepEqual([cells[0], cells[2], cells[4]], ["1", "3", "2"]);
  await photograph(page, "desktop");

  await telemetry.getByText("Latest records").click();
  await shows(page, "#records", "offset 2");
  assert.deepEqual(await page.locator("#records pre").allTextContents(), [markup, "left\\u{202e}right", "hex 00 ff"]);
  await photograph(page, "records");
  await page.selectOption("#peek-partition", "0");
  await shows(page, "#records", "There are no records");
  await page.click("#peek-close");
}

/**
 * @param {Page} page
 * @returns {Promise<void>}
 */
async function checkThatItIsLive(page) {
  const curve = page.locator("figure", { hasText: "Ingest" }).locator(".curve");
  const before = await curve.getAttribute("d");
  const device = await mqtt.connectAsync(`mqtt://${mqttAddress}`, { username: "root", password: "secret" });
  for (let i = 0; i < 4; i++) await device.publishAsync("plant/pump", "x".repeat(2000), { qos: 1 });
  await device.endAsync();
  await shows(page, "figcaption", "7 records");
  await shows(page, "details li", "lag 6"); // so the topic has stayed open
  assert.notEqual(await curve.getAttribute("d"), before);
}

/**
 * @param {Page} page
 * @returns {Promise<void>}
 */
async function checkOnAPhoneInTheDark(page) {
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await page.setViewportSize({ width: 360, height: 740 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, "the page scrolls sideways");
  await photograph(page, "phone");
}

/**
 * @param {Page} page
 * @returns {Promise<void>}
 */
async function checkRefusals(page) {
  const secret = page.locator("details", { hasText: "private" });
  await secret.locator("summary").click();
  await secret.getByText("Latest records").click();
  await shows(page, "#records", "may not read the topic");
  await page.click("#peek-close");
  await assert.rejects(
    page.evaluate(() => document.body.insertAdjacentHTML("beforeend", "<p>")),
    /TrustedHTML/,
  );

  await page.context().setOffline(true);
  await shows(page, "#offline", "does not answer");
  await shows(page, "#verdict", "no answer");
  await page.context().setOffline(false);
  await page.selectOption("#span", "24h");
  await page.locator("#offline").waitFor({ state: "hidden" });
}

/** @returns {Promise<void>} */
async function main() {
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  const browser = await chromium.launch({ executablePath, args });
  try {
    const page = await browser.newPage({ httpCredentials: { username: "technician", password: "secret" } });
    page.setDefaultTimeout(45_000);
    /** @type {string[]} */
    const complaints = [];
    page.on("console", (message) => complaints.push(message.text()));
    page.on("pageerror", (error) => complaints.push(error.message));
    page.on("request", (request) => request.url().startsWith(`${origin}/`) || complaints.push(request.url()));
    await page.goto(origin);
    await checkAnswers(page);
    await checkTopicsAndRecords(page);
    await checkThatItIsLive(page);
    await checkOnAPhoneInTheDark(page);
    assert.equal(await page.locator("#injected, main img, dialog img").count(), 0);
    assert.deepEqual(complaints, []);
    await checkRefusals(page);
  } finally {
    await browser.close();
  }
}

main().catch((error) => {
  console.error(error);
  process.exitCode = 1;
});
