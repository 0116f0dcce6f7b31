// The header and the live charts, from /v1/models, /health and /metrics.

const POINTS = 60;
/** Of the template's viewBox. */
const [WIDTH, HEIGHT] = [100, 40];

const percent = (part, whole) => (whole > 0 ? (100 * part) / whole : 0);
const whole = (value) => Math.round(value).toLocaleString("en");

/** `read` takes the metrics now and at the poll before, and gives the value and a note. `floor` is the least scale. */
const CHARTS = [
  {
    name: "Throughput",
    floor: 10,
    read: (now, before) => {
      const tokens = now["vllm:generation_tokens_total"] - before["vllm:generation_tokens_total"];
      return [Math.max(tokens, 0) / (now.seconds - before.seconds), "tokens a second"];
    },
  },
  {
    name: "Streams",
    floor: 4,
    read: (now) => [now["vllm:num_requests_running"], `running, ${whole(now["vllm:num_requests_waiting"])} waiting`],
  },
  {
    name: "Prompt cache",
    unit: "%",
    floor: 100,
    read: (now) => [
      percent(now["vllm:prefix_cache_hits_total"], now["vllm:prefix_cache_queries_total"]),
      `reused, ${whole(now["verbatim:prompt_cache_bytes"] / 2 ** 20)} MiB held`,
    ],
  },
  {
    name: "Drafts accepted",
    unit: "%",
    floor: 100,
    read: (now) => {
      const drafted = now["vllm:spec_decode_num_draft_tokens_total"];
      return [percent(now["vllm:spec_decode_num_accepted_tokens_total"], drafted), `of ${whole(drafted)} drafted`];
    },
  },
].map((chart) => {
  const figure = document.getElementById("chart").content.firstElementChild.cloneNode(true);
  figure.querySelector(".name").textContent = chart.name;
  document.getElementById("charts").append(figure);
  return { ...chart, figure, values: [] };
});

function draw(chart, now, before) {
  const [value, note] = chart.read(now, before);
  chart.values = [...chart.values, value].slice(-POINTS);
  const [scale, step] = [1.08 * Math.max(chart.floor, ...chart.values), WIDTH / Math.max(chart.values.length - 1, 1)];
  const line = chart.values.map((point, index) => `${index * step},${HEIGHT * (1 - point / scale)}`).join(" ");
  chart.figure.querySelector("strong").textContent = whole(value) + (chart.unit ?? "");
  chart.figure.querySelector(".note").textContent = note;
  chart.figure.querySelector("polyline").setAttribute("points", line);
  chart.figure.querySelector("polygon").setAttribute("points", `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}`);
}

async function get(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function readMetrics() {
  const samples = (await (await get("metrics")).text()).matchAll(/^([\w:]+)\{.*\} (\S+)$/gm);
  const values = Object.fromEntries([...samples].map(([, name, value]) => [name, Number(value)]));
  return { ...values, seconds: performance.now() / 1000 };
}

async function showModel() {
  const [model] = (await (await get("v1/models")).json()).data;
  document.getElementById("model").textContent = model.id;
  document.getElementById("fingerprint").textContent = model.system_fingerprint;
}

async function poll(before) {
  const health = document.getElementById("health");
  let now;
  try {
    await get("health");
    if (!before) await showModel();
    now = await readMetrics();
    for (const chart of CHARTS) draw(chart, now, before ?? { ...now, seconds: now.seconds - 1 });
    health.textContent = "serving";
  } catch (failure) {
    health.textContent = failure instanceof TypeError ? "unreachable" : failure.message;
  }
  health.classList.toggle("bad", !now);
  setTimeout(poll, 1000, now);
}

poll();
