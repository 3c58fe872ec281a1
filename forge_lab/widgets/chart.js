// One panel of the dashboard, drawn as SVG. frontend.py joins this file to dashboard.js.

const MOST_IN_TIP = 8; // series
const MARGIN = { left: 54, right: 14, top: 8, bottom: 22 };

/** Make an element. Strings among its children become text, never markup. */
function make(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Replace an element's children only if they differ, as replacing them loses a click or the focus. */
function setChildren(parent, nodes) {
  if (nodes.length !== parent.children.length || nodes.some((node, i) => node !== parent.children[i])) parent.replaceChildren(...nodes);
}

/** A short line in a run's colour and dashes. */
const swatch = ({ colour, dashes }) => make("span", {
  className: "forge-swatch",
  innerHTML: `<svg width="22" height="8"><path d="M0 4h22" stroke="${colour}" stroke-width="3" stroke-dasharray="${dashes.join(" ")}"/></svg> `,
});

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

/** One panel. A series is {name, colour, dashes, dots, points}, and a point {x, y, shown, step}. */
class Chart {
  constructor(key, onZoom) {
    this.title = make("div", { className: "forge-title" });
    this.plot = make("div", { className: "forge-plot" });
    this.cursor = make("div", { className: "forge-cursor", hidden: true });
    this.tip = make("div", { className: "forge-tip", hidden: true, role: "tooltip" });
    this.node = make("div", { className: "forge-chart" }, this.title, this.plot, this.cursor, this.tip);
    this.node.dataset.metric = key;
    const at = (event) => event.clientX - this.plot.getBoundingClientRect().left;
    this.plot.onpointermove = (event) => {
      this.pointerY = event.clientY - this.plot.getBoundingClientRect().top;
      this.point(at(event));
    };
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
    this.distance = (point) => Math.abs(py(point.shown) - this.pointerY);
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
    for (const { points, colour, dashes, dots } of this.series) {
      const line = (field, style) => {
        const path = points.map((point) => `${px(point.x)},${py(point[field])}`).join(" ");
        parts.push(`<polyline points="${path}" stroke="${colour}" ${style}/>`);
      };
      if (points.some((point) => point.shown !== point.y)) line("y", 'opacity=".35"');
      const pattern = `stroke-dasharray="${dashes.join(" ") || (dots ? "4 3" : "none")}"`;
      line("shown", dots ? pattern : `${pattern} stroke-width="1.6" data-last-step="${points.at(-1).step}"`);
      for (const point of dots || points.length === 1 ? points : []) {
        parts.push(`<circle cx="${px(point.x)}" cy="${py(point.y)}" r="${points.length > 40 ? 2 : 3.2}" fill="${colour}"/>`);
      }
    }
    svg.innerHTML = parts.join("");
    this.point(this.pointer);
  }

  /** Show the values of the series nearest to the pointer, which is `pixel` from the left or undefined. */
  point(pixel) {
    this.pointer = pixel;
    this.tip.hidden = this.cursor.hidden = pixel === undefined || !this.series?.length;
    if (this.tip.hidden) return;
    const x = this.valueAt(pixel), from = this.dragStart ?? pixel;
    const all = this.series.map((each) => [each, each.points.reduce((a, b) => (Math.abs(b.x - x) < Math.abs(a.x - x) ? b : a))]);
    const nearest = [...all].sort(([, a], [, b]) => this.distance(a) - this.distance(b)).slice(0, MOST_IN_TIP);
    this.tip.replaceChildren(...all.filter((pair) => nearest.includes(pair)).map(([each, near]) => {
      const smoothed = near.shown === near.y ? "" : ` (smoothed ${formatNumber(near.shown)})`;
      const where = `step ${near.step.toLocaleString("en")}` + (near.x === near.step ? "" : `, ${this.formatX(near.x)}`);
      const value = make("b", {}, formatNumber(near.y));
      return make("div", {}, swatch(each), `${each.name}: `, value, `${smoothed} at ${where}`);
    }));
    Object.assign(this.cursor.style, { left: `${Math.min(from, pixel)}px`, width: `${Math.abs(pixel - from)}px` });
    const roomRight = this.node.parentNode.getBoundingClientRect().right - this.node.getBoundingClientRect().left;
    const fitsRight = pixel + 12 + this.tip.offsetWidth < roomRight;
    this.tip.style.left = `${fitsRight ? pixel + 12 : pixel - 12 - this.tip.offsetWidth}px`;
  }
}
