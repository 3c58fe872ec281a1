// The browser's half of live.py: it shows what the kernel sends, with chart.js and listing.js.

const VIEW = "application/vnd.jupyter.widget-view+json";
const SILENT_MS = 5000; // the kernel sends a beat every second
const NOT_SMOOTHED = new Set(["lr", "lambda", "ram_gb", "vram_gb", "dropped_steps"]);

/** A metric's series: for each run its line, and its validations as dots. Those are its val_NAME, if it has one. */
function seriesOf(key, runs, view) {
  return runs.flatMap((run) => run.rows.map((rows, kind) => {
    const dots = kind === 1, field = dots && rows.some((row) => Object.hasOwn(row, `val_${key}`)) ? `val_${key}` : key;
    const points = rows
      .filter((row) => Object.hasOwn(row, field) && Object.hasOwn(row, view.x))
      .map((row) => ({ x: row[view.x], y: row[field], step: row.step }));
    smooth(points, dots || NOT_SMOOTHED.has(key) ? 0 : view.smoothing);
    return { name: run.name + (field === key ? "" : ", validation"), colour: run.colour, dashes: run.dashes, dots, points };
  }));
}

/** The `LiveState` that a `Charts` widget draws. frontend.py says why that is a widget of its own. */
const stateOf = (charts) => charts.widget_manager.get_model(charts.get("source_id"));

/**
 * Keep a view's two outputs right in JupyterLab's document after a page reload. This runs even with no view on screen.
 *
 * After a reload, JupyterLab drops the kernel's display updates: the still, and the final table and picture. The cell
 * lacks the view if the notebook was not saved since it ran. And if restoring the widgets takes about 2 s, JupyterLab
 * can give up on a view with "model not found" just as the model arrives.
 */
async function initialize({ model: charts }) {
  const state = await stateOf(charts);
  const output = (data) => ({ output_type: "display_data", data, metadata: {} });
  const repair = async (isFirst) => {
    const id = state.get("view_id"), { views } = await state.widget_manager.get_model(id), final = state.get("final");
    const live = { [VIEW]: { model_id: id, version_major: 2, version_minor: 0 }, "text/plain": "A live view of training" };
    const [first, second] = (final.length ? final : [live, state.get("still")]).map(output);
    for (const cell of state.widget_manager.context?.model?.cells ?? []) {
      const { outputs } = cell, count = outputs?.length ?? 0;
      const i = [...Array(count).keys()].find((k) => outputs.get(k).data[VIEW]?.model_id === id);
      if (i + 1 < count) {
        if (final.length || !Object.keys(views ?? {}).length) outputs.set(i, first);
        if (outputs.get(i + 1).data["text/html"] !== second.data["text/html"]) outputs.set(i + 1, second);
      } else if (isFirst && outputs && !final.length && cell.id === state.get("running_cell")) {
        outputs.clear(); // these two lines are what running the cell did
        cell.trusted = true;
        for (const each of [first, second]) outputs.add(each);
      }
    }
  };
  const soon = (isFirst) => setTimeout(repair, 1000, isFirst); // JupyterLab's own attempt goes first
  state.on("change:final change:still", () => soon(false));
  soon(true);
}

async function render({ model: widget, el }) {
  const model = await stateOf(widget);
  const view = { x: "step", log: null, smoothing: 0, zoom: null }, charts = new Map(); // until `log` is set, the kernel chooses
  const [table, buttons, legend, grid, answers] = ["table", "buttons", "legend", "grid", "answers"].map((name) => make("div", { className: `forge-${name}` }));
  const notice = make("div", { className: "forge-notice", hidden: true, role: "status" },
    "This view is no longer live: its kernel has restarted or does not answer. Run the cell again to see the run as it is now.");
  let older = [], frame = { runs: [], panels: [], logs: [] }, heardAt = Date.now();

  const change = (values) => { Object.assign(view, values); draw(); };
  const axes = Object.entries({ step: "steps", tokens: "tokens", elapsed_s: "time" }).map(([value, name]) => new Option(name, value));
  const reset = make("button", { hidden: true, onclick: () => change({ zoom: null }) }, "Reset zoom");
  const log = make("input", { type: "checkbox", onchange: () => change({ log: log.checked }) });
  const list = new RunList(model, view);
  const controls = make("div", { className: "forge-controls" },
    make("label", {}, "x axis ", make("select", { onchange: (e) => change({ x: e.target.value, zoom: null }) }, ...axes)),
    make("label", {}, log, " log scale"),
    make("label", {}, "smoothing ", make("input", {
      type: "range", min: 0, max: 0.99, step: 0.01, value: view.smoothing, oninput: (e) => change({ smoothing: +e.target.value }),
    })),
    reset, make("span", { className: "forge-hint" }, "Drag across a chart to zoom. Dots are validations."));
  const root = make("div", { className: "forge-dashboard tex2jax_ignore mathjax_ignore" }, notice, list.node, table, buttons, controls, legend, grid, answers);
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
    setChildren(grid, nodes);
    const range = view.zoom ?? fit(xs.length ? xs : [0], 0.01), isLog = (key) => view.log ?? frame.logs.includes(key);
    for (const { key, series } of panels) charts.get(key).draw(series, { ...view, log: isLog(key) }, range);
    log.checked = isLog("loss");
    reset.hidden = !view.zoom;
    controls.hidden = legend.hidden = !panels.length;
  }

  function showFrame() {
    const before = frame;
    frame = JSON.parse(model.get("frame"));
    if (frame.table !== before.table) table.innerHTML = frame.table; // escaped by the kernel
    if (frame.answers !== before.answers) answers.innerHTML = frame.answers; // and so are these
    if (JSON.stringify(frame.buttons) !== JSON.stringify(before.buttons)) {
      buttons.replaceChildren(...frame.buttons.map(({ label, path, disabled }) => make("button", {
        disabled, title: "The trainer finishes its step and saves it.", onclick: () => model.send({ stop: path }),
      }, label)));
    }
    legend.replaceChildren(...frame.runs.map((run) => make("span", {}, swatch(run), run.name)));
    draw();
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
    "change:choices change:ticked": () => list.show(),
    "msg:custom": ({ figure }) => list.receiveFigure(figure),
  }, root);
  const timer = setInterval(checkLive, 500), observer = new ResizeObserver(() => requestAnimationFrame(draw));
  observer.observe(grid);
  readOlder();
  showFrame();
  list.show();
  return () => { clearInterval(timer); observer.disconnect(); model.off(null, null, root); };
}

export default { initialize, render };
