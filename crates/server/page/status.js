// The header and the live charts, from /health, /v1/models and /metrics.

import { Failure, get, needsKey, servedModel } from "./api.js";
import { byId, fromTemplate, whole } from "./dom.js";

const POLL_MS = 1000;
const WINDOW_SECONDS = 60;
/** Of the template's viewBox. */
const [WIDTH, HEIGHT] = [100, 40];

/** A share of nothing is NaN, which is shown as a dash. */
const percent = (part, all) => (100 * part) / all;

/**
 * `read` gives the value and a note. It takes the metrics now, and how much one has grown since the poll before and
 * over the last minute. `floor` is the least scale.
 */
const CHARTS = [
  {
    name: "Throughput",
    floor: 10,
    read: ({ lately }) => [lately("vllm:generation_tokens_total") / lately("seconds"), "tokens a second"],
  },
  {
    name: "Streams",
    floor: 4,
    read: ({ now }) => [now["vllm:num_requests_running"], `running, ${whole(now["vllm:num_requests_waiting"])} waiting`],
  },
  {
    name: "Prompt cache",
    unit: "%",
    floor: 100,
    read: ({ now, inMinute }) => [
      percent(inMinute("vllm:prefix_cache_hits_total"), inMinute("vllm:prefix_cache_queries_total")),
      `reused, ${whole(now["verbatim:prompt_cache_bytes"] / 2 ** 20)} MiB held`,
    ],
  },
  {
    name: "Drafts accepted",
    unit: "%",
    floor: 100,
    read: ({ inMinute }) => {
      const drafted = inMinute("vllm:spec_decode_num_draft_tokens_total");
      return [percent(inMinute("vllm:spec_decode_num_accepted_tokens_total"), drafted), `of ${whole(drafted)} drafted`];
    },
  },
].map((chart) => {
  const figure = fromTemplate("chart");
  figure.querySelector(".name").textContent = chart.name;
  byId("charts").append(figure);
  return { ...chart, figure };
});

/** The polls of the last minute, each with its metrics and what every chart read then. */
let polls = [];

function record(now) {
  const hasRestarted = (before) => Object.keys(now).some((name) => name.endsWith("_total") && now[name] < before[name]);
  polls = polls.filter((poll) => now.seconds - poll.now.seconds <= WINDOW_SECONDS);
  if (polls.length > 0 && hasRestarted(polls.at(-1).now)) polls = [];
  const since = (poll) => (name) => now[name] - (poll?.now ?? now)[name];
  const metrics = { now, lately: since(polls.at(-1)), inMinute: since(polls[0]) };
  polls.push({ now, readings: CHARTS.map((chart) => chart.read(metrics)) });
}

function draw({ figure, floor, unit = "" }, index) {
  const [value, note] = polls.at(-1).readings[index];
  const points = polls.map(({ now, readings }) => [now.seconds - polls[0].now.seconds, readings[index][0] || 0]);
  const [span, scale] = [points.at(-1)[0] || 1, 1.08 * Math.max(floor, ...points.map(([, height]) => height))];
  const line = points.map(([time, height]) => `${(WIDTH * time) / span},${HEIGHT * (1 - height / scale)}`).join(" ");
  figure.querySelector("strong").textContent = Number.isNaN(value) ? "–" : whole(value) + unit;
  figure.querySelector(".note").textContent = note;
  figure.querySelector("polyline").setAttribute("points", line);
  figure.querySelector("polygon").setAttribute("points", `0,${HEIGHT} ${line} ${WIDTH},${HEIGHT}`);
}

async function readMetrics() {
  const samples = (await (await get("metrics")).text()).matchAll(/^([\w:]+)\{.*\} (\S+)$/gm);
  const values = Object.fromEntries([...samples].map(([, name, value]) => [name, Number(value)]));
  return { ...values, seconds: performance.now() / 1000 };
}

/** Gives what is wrong, if anything is. */
async function refresh(onModel) {
  try {
    await get("health");
    if (needsKey()) return "Needs a key";
    const model = await servedModel();
    showText("model", model.id);
    showText("fingerprint", model.system_fingerprint);
    onModel(model);
    record(await readMetrics());
    CHARTS.forEach(draw);
    return undefined;
  } catch (failure) {
    if (!(failure instanceof Failure) || failure.code === "unreachable") return "Not responding";
    return needsKey() ? "Needs a key" : failure.message;
  }
}

/** Setting the same text again would drop a selection, and make a screen reader repeat it. */
function showText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export async function watchServer(onModel) {
  const trouble = await refresh(onModel);
  showText("health", trouble ?? "Serving");
  document.body.classList.toggle("stale", trouble !== undefined);
  setTimeout(watchServer, POLL_MS, onModel);
}
