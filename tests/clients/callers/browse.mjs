// Opens /docs, gives the key, runs an op and a pipeline, and prints their replies and every address that was asked for.
import { chromium } from "playwright-core";

const [url, executablePath, screenshot] = process.argv.slice(2);
const args = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
const browser = await chromium.launch({ executablePath, args });
const page = await browser.newPage({ viewport: { width: 1100, height: 1500 } });
const asked = [];
const replies = [];
page.on("request", request => asked.push(request.url()));
await page.goto(url);
await page.locator("button.authorize").click();
await page.locator(".modal-ux input").fill("key");
await page.locator(".modal-ux button.authorize").click();
await page.locator(".modal-ux .btn-done").click();
for (const id of ["pipelines-pipeline_embed_int8", "ops-scale"]) {
  const operation = page.locator(`#operations-${id}`);
  await operation.locator(".opblock-summary-control").click();
  await operation.locator("button.execute").click();
  replies.push(JSON.parse(await operation.locator(".live-responses-table .highlight-code pre").first().textContent()));
}
await page.evaluate(() => scrollTo(0, 0));
await page.screenshot({ path: screenshot });
await browser.close();
console.log(JSON.stringify({ asked, replies }));
