// The browser's half of listing.py: the list of runs, to tick, sort and download.

/** Compare two cells. Numbers inside text are compared by value, so that lr=0.0003 comes before lr=0.001. */
function compareCells(a, b) {
  if (typeof a === "number") return a - b;
  const [left, right] = [a, b].map((text) => text.split(/(\d+\.?\d*(?:e[-+]?\d+)?)/));
  const orders = left.map((part, i) => (i % 2 ? part - (right[i] ?? -Infinity) : part.localeCompare(right[i] ?? "")));
  return orders.find(Boolean) ?? left.length - right.length;
}

const download = (name, href) => make("a", { download: name, href }).click();

/** `model` is the `LiveState`, and `view` holds the axes that the user has chosen. */
class RunList {
  constructor(model, view) {
    Object.assign(this, { model, column: null, sign: 1, rows: new Map() });
    this.head = make("tr");
    this.body = make("tbody");
    this.note = make("div");
    const table = make("button", { onclick: () => this.downloadTable() }, "Download table (CSV)");
    this.figure = make("button", { onclick: () => { this.waiting = true; model.send(view); this.show(); } });
    this.node = make("div", {},
      make("div", { className: "forge-choices" }, make("table", {}, make("thead", {}, this.head), this.body), this.note),
      make("div", { className: "forge-buttons" }, table, this.figure));
  }

  /** The rows in the chosen order. Those without a value come last either way. */
  sorted() {
    const { header, rows } = this.model.get("choices"), i = header.indexOf(this.column);
    const order = (a, b) => (a === null || b === null ? (a === null) - (b === null) : this.sign * compareCells(a, b));
    return i < 0 ? rows : [...rows].sort((a, b) => order(a.values[i], b.values[i]));
  }

  /** Update the list. Its elements are kept, so that a click or the focus survives a live run's update. */
  show() {
    const { header, notes } = this.model.get("choices"), ticked = this.model.get("ticked");
    if ((this.node.hidden = !header)) return;
    if (this.head.textContent !== header.join("")) {
      this.head.replaceChildren(make("th"), ...header.map((name) => make("th", {}, make("button", { onclick: () => this.sortBy(name) }, name))));
      this.rows.clear();
    }
    for (const cell of this.head.cells) cell.ariaSort = cell.textContent !== this.column ? null : this.sign > 0 ? "ascending" : "descending";
    const nodes = this.sorted().map(({ path, cells }) => {
      if (!this.rows.has(path)) {
        const box = make("input", { type: "checkbox", ariaLabel: cells[0], onchange: () => this.tick(path, box.checked) });
        this.rows.set(path, make("tr", {}, make("td", {}, box), ...cells.map(() => make("td"))));
      }
      const row = this.rows.get(path);
      row.querySelector("input").checked = ticked.includes(path);
      cells.forEach((text, i) => row.cells[i + 1].textContent === text || (row.cells[i + 1].textContent = text));
      return row;
    });
    setChildren(this.body, nodes);
    this.note.textContent = notes.join(" ");
    this.figure.textContent = this.waiting ? "Waiting for the kernel" : "Download figure (PNG)";
    this.figure.disabled = this.waiting || !ticked.length;
  }

  sortBy(column) {
    Object.assign(this, { column, sign: column === this.column ? -this.sign : 1 });
    this.show();
  }

  tick(path, on) {
    const others = this.model.get("ticked").filter((each) => each !== path);
    this.model.set("ticked", on ? [...others, path] : others);
    this.model.save_changes();
  }

  downloadTable() {
    const lines = [this.model.get("choices"), ...this.sorted()].map(({ csv }) => csv);
    download("runs.csv", `data:text/csv;charset=utf-8,${encodeURIComponent(lines.join("").toWellFormed())}`);
  }

  receiveFigure(png) {
    if (this.waiting && png) download("runs.png", `data:image/png;base64,${png}`); // other views hear it too
    this.waiting = false;
    this.show();
  }
}
