// The charts, drawn from the differences between readings of /metrics.
import { $, url } from "./dom.js";

const POLL_MS = 500;
const STEPS = 120;
const PLOT = { left: 34, top: 6, width: 266, height: 78 };
let readings = [];

async function readMetrics() {
  const response = await fetch(url("metrics"));
  if (!response.ok) throw new Error((await response.json()).error.message);
  const reading = { seconds: performance.now() / 1000, choices: [], drafted_tokens_total: 0, accepted_tokens_total: 0 };
  // Series that differ in their labels, such as those of several models, are added up.
  for (const [, name, labels, value] of (await response.text()).matchAll(/^outrider_(\w+)(\{.*\})? (\S+)$/gm)) {
    const drafts = name === "planner_choices_total" && labels.match(/[{,]drafts="(\d+)"/)[1];
    if (drafts) reading.choices[drafts] = (reading.choices[drafts] ?? 0) + Number(value);
    else reading[name] = (reading[name] ?? 0) + Number(value);
  }
  return reading;
}

function draw(svg, tag, attributes, text = "") {
  const node = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
}

// `labels` are pairs of a place from 0 to 1 and a text.
function drawBars(figure, { values, top, unit = "", labels, headline }) {
  const svg = $(`${figure} svg`);
  const floor = PLOT.top + PLOT.height;
  const step = PLOT.width / values.length;
  svg.replaceChildren();
  for (const share of [0, 0.5, 1]) {
    const y = floor - share * PLOT.height;
    draw(svg, "line", { x1: PLOT.left, x2: PLOT.left + PLOT.width, y1: y, y2: y });
    draw(svg, "text", { x: PLOT.left - 4, y: y + 3, "text-anchor": "end" }, share * top + unit);
  }
  values.forEach((value, i) => {
    const height = (value / top) * PLOT.height;
    if (height > 0) draw(svg, "rect", { x: PLOT.left + (i + 0.1) * step, y: floor - height, width: 0.8 * step, height });
  });
  for (const [place, text] of labels) {
    const anchor = place === 0 ? "start" : place === 1 ? "end" : "middle";
    draw(svg, "text", { x: PLOT.left + place * PLOT.width, y: floor + 13, "text-anchor": anchor }, text);
  }
  $(`${figure} output`).value = headline;
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 10)));
  return Math.max(1, Math.ceil(value / unit)) * unit;
}

function drawCharts() {
  const [first, last] = [readings[0], readings.at(-1)];
  const overTime = (measure) => [
    ...Array(STEPS + 1 - readings.length).fill(0),
    ...readings.slice(1).map((now, i) => measure(readings[i], now) || 0),
  ];
  const speed = (a, b) => (b.generated_tokens_total - a.generated_tokens_total) / (b.seconds - a.seconds);
  const acceptance = (a, b) =>
    (100 * (b.accepted_tokens_total - a.accepted_tokens_total)) / (b.drafted_tokens_total - a.drafted_tokens_total);
  const labels = [[0, `${Math.round((STEPS * POLL_MS) / 1000)} s ago`], [1, "now"]];

  const speeds = overTime(speed);
  drawBars("#speed", {
    values: speeds, top: roundUp(Math.max(...speeds)), labels, headline: `${Math.round(speeds.at(-1))} tokens/s`,
  });
  const accepted = acceptance(first, last);
  drawBars("#acceptance", {
    values: overTime(acceptance), top: 100, unit: "%", labels,
    headline: Number.isNaN(accepted) ? "–" : `${Math.round(accepted)}%`,
  });

  const counts = Array.from({ length: Math.max(16, last.choices.length) },
    (_, drafts) => (last.choices[drafts] ?? 0) - (first.choices[drafts] ?? 0));
  const rounds = counts.reduce((sum, count) => sum + count, 0);
  const shares = counts.map((count) => (100 * count) / rounds || 0);
  drawBars("#planner", {
    values: shares, top: roundUp(Math.max(...shares)), unit: "%",
    labels: counts.map((_, drafts) => [(drafts + 0.5) / counts.length, drafts]),
    headline: rounds ? `mean ${shares.reduce((sum, share, drafts) => sum + (share * drafts) / 100, 0).toFixed(1)}` : "–",
  });
}

// `onContact` is called whenever the server begins to answer, since it may have come back with other models.
export async function poll(onContact) {
  try {
    if (readings.length === 0) await onContact();
    readings = [...readings.slice(-STEPS), await readMetrics()];
    const { requests_running = 0, requests_waiting = 0 } = readings.at(-1);
    $("#load").textContent = `${requests_running} running · ${requests_waiting} waiting`;
    drawCharts();
  } catch (error) {
    readings = [];  // a server that comes back counts from zero
    $("#load").textContent = error instanceof TypeError ? "the server is not answering" : error.message;
  }
  setTimeout(poll, POLL_MS, onContact);
}
