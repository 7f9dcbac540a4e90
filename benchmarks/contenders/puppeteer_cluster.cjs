// puppeteer-cluster with a context for each job. A cluster's size is fixed, so each size gets one, warmed up.
const path = require("path");
const readline = require("readline");

const [peers, executablePath, sandboxed] = process.argv.slice(2);
const peer = require("module").createRequire(path.join(peers, "index.js"));
const {Cluster} = peer("puppeteer-cluster");

async function launch(size, job) {
  const cluster = await Cluster.launch({
    puppeteer: peer("puppeteer-core"),
    concurrency: Cluster.CONCURRENCY_CONTEXT,
    maxConcurrency: size,
    puppeteerOptions: {
      executablePath,
      headless: "shell",
      args: sandboxed === "true" ? [] : ["--no-sandbox"],
      defaultViewport: {width: 1280, height: 720},
    },
  });
  await cluster.task(async ({page, data}) => {
    await page.goto(data.url);
    return data.output === "pdf" ? page.pdf({format: "A4", printBackground: true}) : page.screenshot();
  });
  await cluster.execute(job);
  return cluster;
}

(async () => {
  let cluster, size;
  for await (const line of readline.createInterface({input: process.stdin})) {
    const {jobs, at_once, pause_s, ...job} = JSON.parse(line);
    if (size !== at_once) {
      await cluster?.close();
      cluster = await launch(size = at_once, job);
    }
    const began = performance.now(), times_s = [];
    let left = jobs;
    await Promise.all(Array.from({length: at_once}, async () => {
      while (left-- > 0) {
        if (pause_s) await new Promise(done => setTimeout(done, pause_s * 1000));
        const asked = performance.now();
        await cluster.execute(job).then(() => times_s.push((performance.now() - asked) / 1000), () => {});
      }
    }));
    const jobs_per_s = times_s.length / (performance.now() - began) * 1000;
    console.log(JSON.stringify({jobs_per_s, failures: jobs - times_s.length, times_s}));
  }
})();
