// Draws each [data-chart] with uPlot, in the page's colours. The arrow keys move along a chart.

import { announce } from "./live.js";

const HEIGHT = 240;
const COLOUR_COUNT = 6;
const KEY_STEPS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -7, PageDown: 7, Home: -Infinity, End: Infinity };

const plots = new Map();
const cursorXByChartId = new Map(); // Set by the keyboard, and preserved across redraws.
const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const getSeriesColour = (seriesIndex) => getColour(seriesIndex < COLOUR_COUNT ? `series-${seriesIndex}` : "rest");
const formatNumber = new Intl.NumberFormat("en", { maximumFractionDigits: 3 }).format;
const formatCompact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const createDateFormatter = (options) => (seconds) =>
  new Date(seconds * 1000).toLocaleDateString("en", { timeZone: "UTC", ...options });

function buildAxis(options) {
  const font = `12px ${getComputedStyle(document.body).fontFamily}`;
  return { font, stroke: getColour("muted"), ticks: { show: false }, grid: { stroke: getColour("line"), width: 1 }, ...options };
}

// Each kind gives uPlot's series and data. `formatValue` takes the cursor's index, or null for no cursor.

// Stacked bars are drawn as running totals, the tallest first.
function buildDailyConfig(chart) {
  const series = chart.series.map(([label, counts], seriesIndex) => ({
    label,
    fill: getSeriesColour(seriesIndex),
    width: 0,
    paths: uPlot.paths.bars({ size: [0.72, 40] }),
    points: { show: false },
    formatValue: (day) => formatNumber(day === null ? counts.reduce((a, b) => a + b) : counts[day]),
  }));
  const data = chart.series.map((_, seriesIndex) =>
    chart.x.map((_, day) => chart.series.slice(seriesIndex).reduce((sum, [, counts]) => sum + counts[day], 0)),
  );
  return {
    series,
    data,
    maxY: Math.max(...data[0]),
    padding: 43200,
    steps: [1, 2, 7, 14, 30, 60, 120].map((count) => count * 86400),
    tick: createDateFormatter({ month: "short", day: "numeric" }),
    formatValue: (day) => (day === null ? `all ${chart.x.length}` : createDateFormatter({ dateStyle: "medium" })(chart.x[day])),
  };
}

function buildLineConfig(chart) {
  const last = chart.x.length - 1;
  const series = chart.series.map(([label, values], seriesIndex) => ({
    label,
    stroke: getSeriesColour(seriesIndex),
    width: 2,
    points: { show: values.length < 30, size: 8, fill: getSeriesColour(seriesIndex) },
    formatValue(index) {
      const [value, margin] = [values[index ?? last], chart.margins?.[seriesIndex][index ?? last]];
      if (value === null) return "none";
      return margin == null ? formatNumber(value) : `${value.toFixed(3)} ± ${margin.toFixed(3)}`;
    },
  }));
  const data = chart.series.map(([, values]) => values);
  return {
    series,
    data,
    maxY: Math.max(...data.flatMap((values, seriesIndex) => values.map((value, index) => value + (chart.margins?.[seriesIndex][index] ?? 0)))),
    padding: 0.5,
    steps: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power)),
    tick: formatCompact,
    formatValue: (index) => formatNumber(chart.x[index ?? last]) + (chart.notes ? ` (${chart.notes[index ?? last]})` : ""),
  };
}

function drawIntervals(plot, chart) {
  const { ctx } = plot;
  const cap = 3 * devicePixelRatio;
  ctx.save();
  Object.assign(ctx, { lineWidth: 1.5 * devicePixelRatio, globalAlpha: 0.6 });
  chart.margins?.forEach((margins, seriesIndex) => {
    ctx.strokeStyle = getSeriesColour(seriesIndex);
    ctx.beginPath();
    chart.series[seriesIndex][1].forEach((value, index) => {
      if (margins[index] === null) return;
      const x = plot.valToPos(chart.x[index], "x", true);
      const ends = [Math.max(0, value - margins[index]), value + margins[index]].map((end) => plot.valToPos(end, "y", true));
      ctx.moveTo(x, ends[0]);
      ctx.lineTo(x, ends[1]);
      for (const y of ends) {
        ctx.moveTo(x - cap, y);
        ctx.lineTo(x + cap, y);
      }
    });
    ctx.stroke();
  });
  ctx.restore();
}

function drawChart(figure) {
  const chart = JSON.parse(figure.dataset.chart);
  const { series, data, maxY, padding, steps, tick, formatValue } = { days: buildDailyConfig, lines: buildLineConfig }[chart.kind](chart);
  const options = {
    width: figure.clientWidth,
    height: HEIGHT,
    cursor: { y: false, drag: { x: false }, points: { show: false } },
    legend: { markers: { width: 0, fill: (_plot, index) => getSeriesColour(index - 1) } },
    scales: {
      x: { time: false, range: () => [chart.x[0] - padding, chart.x.at(-1) + padding] },
      y: { range: () => [0, 1.08 * maxY || 1] },
    },
    axes: [
      buildAxis({ incrs: steps, space: 70, size: 30, grid: { show: false }, values: (_plot, all) => all.map(tick) }),
      buildAxis({ size: 46, space: 45, values: (_plot, all) => all.map(formatCompact) }),
    ],
    series: [{ label: chart.x_label, formatValue }, ...series].map((entry) => ({
      ...entry,
      value: (_plot, _value, _series, index) => entry.formatValue(index ?? null),
    })),
    hooks: {
      draw: [(plot) => drawIntervals(plot, chart)],
      ready: [(plot) => cursorXByChartId.has(figure.id) && moveCursor(plot, cursorXByChartId.get(figure.id))],
    },
  };
  plots.set(figure, new uPlot(options, [chart.x, ...data], figure));
}

const moveCursor = (plot, x) => plot.setCursor({ left: x === undefined ? -10 : plot.valToPos(x, "x"), top: 0 });

document.addEventListener("keydown", (event) => {
  const plot = plots.get(event.target);
  if (!plot || !(event.key in KEY_STEPS) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const [xs] = plot.data;
  const currentIndex = xs.indexOf(cursorXByChartId.get(event.target.id));
  // The first press of an arrow starts at the newest value.
  const targetIndex = currentIndex < 0 && event.key !== "Home" ? Infinity : currentIndex + KEY_STEPS[event.key];
  const index = Math.max(0, Math.min(xs.length - 1, targetIndex));
  cursorXByChartId.set(event.target.id, xs[index]);
  moveCursor(plot, xs[index]);
  announce(plot.series.map((entry) => `${entry.label}: ${entry.formatValue(index)}`).join("; "));
});

document.addEventListener("focusin", ({ target }) => {
  for (const [figure, plot] of plots) {
    if (figure.id !== target.id && cursorXByChartId.delete(figure.id)) moveCursor(plot);
  }
});

function redrawCharts(isStale) {
  for (const [figure, plot] of plots) {
    if (isStale(figure, plot)) {
      plot.destroy();
      plots.delete(figure);
    }
  }
  for (const figure of document.querySelectorAll("[data-chart]")) plots.has(figure) || drawChart(figure);
}

const redrawResized = () => redrawCharts((figure, plot) => !figure.isConnected || plot.width !== figure.clientWidth);
document.addEventListener("swapped", redrawResized);
new ResizeObserver(redrawResized).observe(document.querySelector(".bar"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => redrawCharts(() => true));
