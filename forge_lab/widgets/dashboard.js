// The browser's half of dashboard.py: it draws the rows that the kernel sends, as SVG.

const COLOURS = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf".split(" "); // matplotlib's
const MARGIN = { left: 54, right: 14, top: 8, bottom: 22 };
const SILENT_MS = 5000; // the kernel sends a beat every second
const NOT_SMOOTHED = new Set(["lr", "lambda", "ram_gb", "vram_gb", "dropped_steps"]);

const colour = (index) => "#" + COLOURS[index % COLOURS.length];

/** Make an element. Strings among its children become text, never markup. */
function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function formatNumber(value, digits = 4) {
  const size = Math.abs(value);
  if (size >= 1e4 && size < 1e15) {
    return new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }).format(value);
  }
  const rounded = Number(value.toPrecision(digits));
  return size > 0 && (size < 1e-3 || size >= 1e15) ? rounded.toExponential() : String(rounded);
}

function formatTime(seconds) {
  if (seconds < 60) return `${formatNumber(seconds, 3)} s`;
  const [hours, minutes, rest] = [seconds / 3600, (seconds % 3600) / 60, seconds % 60].map(Math.floor);
  const two = (number) => String(number).padStart(2, "0");
  return hours ? `${hours}:${two(minutes)}:${two(rest)}` : `${minutes}:${two(rest)}`;
}

/** About `count` round values from low to high. Their spacing is 1, 2 or 5 times a power of ten, or one of `gaps`. */
function linearTicks(low, high, count, gaps = []) {
  const least = (high - low) / count, power = 10 ** Math.floor(Math.log10(least));
  const gap = [...gaps, power, 2 * power, 5 * power, 10 * power].find((each) => each >= least);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, count) {
  if (high / low < 10) return linearTicks(low, high, count);
  const powers = [];
  for (let e = Math.floor(Math.log10(low)); e <= Math.log10(high); e++) powers.push(10 ** e);
  const ticks = (powers.length > count / 2 ? powers : powers.flatMap((power) => [power, 2 * power, 5 * power]))
    .filter((tick) => tick >= low && tick <= high);
  return ticks.filter((_, i) => i % Math.ceil(ticks.length / (count + 1)) === 0);
}

/** The range of the values, widened by `padding` of itself. Equal values get some room around them. */
function fit(values, padding) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const room = high - low > Math.abs(high) * 1e-9 ? (high - low) * padding : Math.abs(high) * 0.05 || 1;
  return [low - room, high + room];
}

/** Set each point's `shown` to an exponential moving average, corrected for its start as in TensorBoard. */
function smooth(points, weight) {
  let sum = 0, mass = 0;
  for (const point of points) {
    sum = weight * sum + point.y;
    mass = weight * mass + 1;
    point.shown = sum / mass;
  }
}

/** One panel. A series is {name, colour, dots, points}, and a point {x, y, shown, step}. */
class Chart {
  constructor(key, onZoom) {
    this.title = make("div", { className: "forge-title" });
    this.plot = make("div", { className: "forge-plot" });
    this.cursor = make("div", { className: "forge-cursor", hidden: true });
    this.tip = make("div", { className: "forge-tip", hidden: true, role: "tooltip" });
    this.node = make("div", { className: "forge-chart" }, this.title, this.plot, this.cursor, this.tip);
    this.node.dataset.metric = key;
    const at = (event) => event.clientX - this.plot.getBoundingClientRect().left;
    this.plot.onpointermove = (event) => this.point(at(event));
    this.plot.onpointerleave = () => this.point((this.dragStart = undefined));
    this.plot.onpointerdown = (event) => (this.dragStart = event.button === 0 ? at(event) : undefined);
    this.plot.onpointerup = (event) => {
      const ends = [this.dragStart, at(event)].sort((a, b) => a - b);
      this.dragStart = undefined;
      if (ends[1] - ends[0] > 8 && this.series?.length) onZoom(ends.map(this.valueAt));
    };
    this.plot.ondblclick = () => onZoom(null);
    // The SVG is kept and only its content replaced, so that a click survives a redraw.
    this.plot.innerHTML = "<svg></svg>";
  }

  draw(series, view, range) {
    const { clientWidth: width, clientHeight: height } = this.plot, svg = this.plot.firstChild;
    const visible = (point) => point.x >= range[0] && point.x <= range[1] && (!view.log || point.y > 0);
    this.series = series.map((each) => ({ ...each, points: each.points.filter(visible) })).filter((each) => each.points.length);
    this.formatX = view.x === "elapsed_s" ? formatTime : (x) => formatNumber(x, 5);
    if (!this.series.length || !width) {
      svg.innerHTML = '<text x="50%" y="50%" text-anchor="middle">no points to show</text>';
      return this.point(undefined);
    }
    const scale = view.log ? Math.log10 : (y) => y;
    const [low, high] = fit(this.series.flatMap((each) => each.points.map((point) => scale(point.y))), 0.05);
    const across = width - MARGIN.left - MARGIN.right, bottom = height - MARGIN.bottom;
    const px = (x) => (MARGIN.left + ((x - range[0]) / (range[1] - range[0])) * across).toFixed(1);
    const py = (y) => (bottom - ((scale(y) - low) / (high - low)) * (bottom - MARGIN.top)).toFixed(1);
    this.valueAt = (pixel) => range[0] + ((pixel - MARGIN.left) / across) * (range[1] - range[0]);

    const rows = Math.max(4, height / 45), columns = Math.max(3.5, across / 80);
    const gaps = view.x === "elapsed_s" ? [1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 86400] : [1];
    const parts = [];
    for (const y of view.log ? logTicks(10 ** low, 10 ** high, rows) : linearTicks(low, high, rows)) {
      parts.push(`<line x1="${MARGIN.left}" x2="${MARGIN.left + across}" y1="${py(y)}" y2="${py(y)}"/>`);
      parts.push(`<text x="${MARGIN.left - 6}" y="${py(y)}" dy=".32em" text-anchor="end">${formatNumber(y, 6)}</text>`);
    }
    for (const x of linearTicks(Math.max(range[0], 0), range[1], columns, gaps)) {
      parts.push(`<line x1="${px(x)}" x2="${px(x)}" y1="${MARGIN.top}" y2="${bottom}"/>`);
      parts.push(`<text x="${px(x)}" y="${height - 6}" text-anchor="middle">${this.formatX(x)}</text>`);
    }
    for (const { points, colour, dots } of this.series) {
      const line = (field, style) => {
        const path = points.map((point) => `${px(point.x)},${py(point[field])}`).join(" ");
        parts.push(`<polyline points="${path}" stroke="${colour}" ${style}/>`);
      };
      if (points.some((point) => point.shown !== point.y)) line("y", 'opacity=".35"');
      line("shown", dots ? 'stroke-dasharray="4 3"' : `stroke-width="1.6" data-last-step="${points.at(-1).step}"`);
      for (const point of dots || points.length === 1 ? points : []) {
        parts.push(`<circle cx="${px(point.x)}" cy="${py(point.y)}" r="${points.length > 40 ? 2 : 3.2}" fill="${colour}"/>`);
      }
    }
    svg.innerHTML = parts.join("");
    this.point(this.pointer);
  }

  /** Show each series' values nearest to the pointer, which is `pixel` from the left or undefined. */
  point(pixel) {
    this.pointer = pixel;
    this.tip.hidden = this.cursor.hidden = pixel === undefined || !this.series?.length;
    if (this.tip.hidden) return;
    const x = this.valueAt(pixel), from = this.dragStart ?? pixel;
    this.tip.replaceChildren(...this.series.map(({ name, colour, points }) => {
      const near = points.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a));
      const smoothed = near.shown === near.y ? "" : ` (smoothed ${formatNumber(near.shown)})`;
      const where = `step ${near.step.toLocaleString("en")}` + (near.x === near.step ? "" : `, ${this.formatX(near.x)}`);
      const value = make("b", {}, formatNumber(near.y));
      return make("div", {}, make("span", { style: `color:${colour}` }, "● "), `${name}: `, value, `${smoothed} at ${where}`);
    }));
    Object.assign(this.cursor.style, { left: `${Math.min(from, pixel)}px`, width: `${Math.abs(pixel - from)}px` });
    const roomRight = this.node.parentNode.getBoundingClientRect().right - this.node.getBoundingClientRect().left;
    const fitsRight = pixel + 12 + this.tip.offsetWidth < roomRight;
    this.tip.style.left = `${fitsRight ? pixel + 12 : pixel - 12 - this.tip.offsetWidth}px`;
  }
}

/** A metric's series: for each run its line, and its validations as dots. The loss's panel has val_loss too. */
function seriesOf(key, runs, view) {
  return runs.flatMap((run, index) => run.rows.map((rows, kind) => {
    const dots = kind === 1, field = dots && key === "loss" ? "val_loss" : key;
    const points = rows
      .filter((row) => Object.hasOwn(row, field) && Object.hasOwn(row, view.x))
      .map((row) => ({ x: row[view.x], y: row[field], step: row.step }));
    smooth(points, dots || NOT_SMOOTHED.has(key) ? 0 : view.smoothing);
    return { name: run.name + (field === key ? "" : ", validation"), colour: colour(index), dots, points };
  }));
}

/** The `LiveState` that a `Charts` widget draws. frontend.py says why that is a widget of its own. */
const stateOf = (charts) => charts.widget_manager.get_model(charts.get("source_id"));

/** In JupyterLab's document, replace the outputs from a state's view on with `bundles`, or else with themselves. */
function replaceOutputs(state, bundles) {
  for (const { outputs } of state.widget_manager.context?.model?.cells ?? []) {
    for (let i = 0; i + (bundles?.length ?? 1) <= (outputs?.length ?? 0); i++) {
      const shown = outputs.get(i).data;
      if (shown["application/vnd.jupyter.widget-view+json"]?.model_id !== state.get("view_id")) continue;
      (bundles ?? [shown]).forEach((data, k) => outputs.set(i + k, { output_type: "display_data", data, metadata: {} }));
    }
  }
}

/**
 * Repair two things that go wrong in JupyterLab after a page reload. This runs even if the view is not on the screen.
 *
 * JupyterLab drops the display update that puts the final table and picture in the view's place. And if restoring the
 * widgets takes about 2 s, it can give up on a view with "model not found" just as the model arrives.
 */
async function initialize({ model: charts }) {
  const state = await stateOf(charts);
  const repair = async () => {
    if (state.get("final").length) return replaceOutputs(state, state.get("final"));
    const { views } = await state.widget_manager.get_model(state.get("view_id"));
    if (!Object.keys(views ?? {}).length) replaceOutputs(state);
  };
  const soon = () => setTimeout(repair, 1000); // JupyterLab's own attempt goes first
  state.on("change:final", soon);
  soon();
}

async function render({ model: widget, el }) {
  const model = await stateOf(widget);
  const view = { x: "step", log: false, smoothing: 0, zoom: null }, charts = new Map();
  const [choices, table, buttons, legend, grid] = ["choices", "table", "buttons", "legend", "grid"]
    .map((name) => make("div", { className: `forge-${name}` }));
  const notice = make("div", { className: "forge-notice", hidden: true, role: "status" },
    "This view is no longer live: its kernel has restarted or does not answer. Run the cell again to see the run as it is now.");
  let older = [], frame = { runs: [], panels: [] }, heardAt = Date.now();

  const change = (values) => { Object.assign(view, values); draw(); };
  const axes = Object.entries({ step: "steps", tokens: "tokens", elapsed_s: "time" }).map(([value, name]) => new Option(name, value));
  const reset = make("button", { hidden: true, onclick: () => change({ zoom: null }) }, "Reset zoom");
  const controls = make("div", { className: "forge-controls" },
    make("label", {}, "x axis ", make("select", { onchange: (e) => change({ x: e.target.value, zoom: null }) }, ...axes)),
    make("label", {}, make("input", { type: "checkbox", onchange: (e) => change({ log: e.target.checked }) }), " log scale"),
    make("label", {}, "smoothing ", make("input", {
      type: "range", min: 0, max: 0.99, step: 0.01, value: view.smoothing, oninput: (e) => change({ smoothing: +e.target.value }),
    })),
    reset, make("span", { className: "forge-hint" }, "Drag across a chart to zoom. Dots are validations."));
  const root = make("div", { className: "forge-dashboard tex2jax_ignore mathjax_ignore" }, notice, choices, table, buttons, controls, legend, grid);
  el.append(root);

  function draw() {
    const runs = frame.runs.map((run, i) => ({ ...run, rows: run.recent.map((rows, k) => [...(older[i]?.[k] ?? []), ...rows]) }));
    const panels = frame.panels.map(([key, title]) => ({ key, title, series: seriesOf(key, runs, view) }));
    const xs = panels.flatMap(({ series }) => series.flatMap(({ points }) => (points.length ? [points[0].x, points.at(-1).x] : [])));
    const nodes = panels.map(({ key, title }) => {
      if (!charts.has(key)) charts.set(key, new Chart(key, (zoom) => change({ zoom })));
      charts.get(key).title.textContent = title;
      return charts.get(key).node;
    });
    if (nodes.length !== grid.children.length || nodes.some((node, i) => node !== grid.children[i])) grid.replaceChildren(...nodes);
    for (const { key, series } of panels) charts.get(key).draw(series, view, view.zoom ?? fit(xs.length ? xs : [0], 0.01));
    reset.hidden = !view.zoom;
    controls.hidden = legend.hidden = !panels.length;
  }

  function showFrame() {
    const before = frame;
    frame = JSON.parse(model.get("frame"));
    if (frame.table !== before.table) table.innerHTML = frame.table; // escaped by the kernel
    if (JSON.stringify(frame.buttons) !== JSON.stringify(before.buttons)) {
      buttons.replaceChildren(...frame.buttons.map(({ label, path, disabled }) => make("button", {
        disabled, title: "The trainer finishes its step and saves it.", onclick: () => model.send({ stop: path }),
      }, label)));
    }
    legend.replaceChildren(...frame.runs.map(({ name }, i) => make("span", {}, make("span", { style: `color:${colour(i)}` }, "● "), name)));
    draw();
  }

  function showChoices() {
    const { table: html = "", paths = [] } = model.get("choices");
    choices.innerHTML = html; // escaped by the kernel
    choices.querySelector("thead tr")?.prepend(make("th"));
    choices.querySelectorAll("tbody tr").forEach((row, i) => {
      const box = make("input", { type: "checkbox", ariaLabel: row.cells[0].textContent, checked: model.get("ticked").includes(paths[i]) });
      box.onchange = () => {
        const boxes = choices.querySelectorAll("input");
        const unlisted = model.get("ticked").filter((path) => !paths.includes(path));
        model.set("ticked", [...unlisted, ...paths.filter((_, k) => boxes[k].checked)]);
        model.save_changes();
      };
      row.prepend(make("td", {}, box));
    });
  }

  function checkLive() {
    const lost = Date.now() - heardAt > SILENT_MS;
    notice.hidden = !lost;
    root.classList.toggle("forge-lost", lost);
  }

  const readOlder = () => (older = JSON.parse(model.get("older")));
  model.on({
    "change:older": readOlder,
    "change:frame": () => queueMicrotask(showFrame), // after `older`, which may come in the same message
    "change:beat": () => (heardAt = Date.now()),
    "change:choices": showChoices,
  }, root);
  const timer = setInterval(checkLive, 500), observer = new ResizeObserver(() => requestAnimationFrame(draw));
  observer.observe(grid);
  for (const start of [readOlder, showChoices, showFrame]) start();
  return () => { clearInterval(timer); observer.disconnect(); model.off(null, null, root); };
}

export default { initialize, render };
