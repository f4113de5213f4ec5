// The status page. Users' text only ever enters it as text nodes.

/**
 * @typedef {[table: string, key: string]} RecordName
 * @typedef {{record: RecordName, rate: number, share: number, window: number, lag: number}} Hot
 * @typedef {{record: RecordName, bytes: number, members: number, patch: number}} Large
 * @typedef {{id: number, time: string, record: RecordName, reason: string}} Letter
 * @typedef {Record<"ago" | "updates" | "writes" | "lag" | "memory" | "journal", number>} Point
 * @typedef {{
 *   store: string, error: string | null, lag: number, window: number, pending: number,
 *   widened: number, letterCount: number, points: Point[], hot: Record<string, Hot[]>,
 *   slowest: Hot | null, large: Large[], letters: Letter[],
 * }} Status
 */

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
/** @param {number} value */
const count = (value) => compact.format(value);
/** @param {number} value */
const seconds = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${count(value)} s`);
/** @param {number} value */
const percent = (value) => `${value.toFixed(value > 0 && value < 10 ? 1 : 0)}%`;
/** @param {string} text */
const short = (text) => (text.length > 200 ? `${text.slice(0, 200)}…` : text);

/** @param {string} id */
function find(id) {
  const found = document.getElementById(id);
  if (!found) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 */
function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "line", "polyline", "text"].includes(tag);
  const node = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  node.append(...children);
  return node;
}

/**
 * @param {string} id
 * @param {Point[]} points
 * @param {[keyof Point, string][]} series
 * @param {(value: number) => string} format
 * @param {{top?: number, isLogarithmic?: boolean}} scale
 */
function chart(id, points, series, format, { top, isLogarithmic }) {
  const [left, right, high, low] = [50, 356, 8, 138];
  const most = Math.max(0.01, ...series.flatMap(([name]) => points.map((point) => point[name])));
  const power = 10 ** Math.floor(Math.log10(most));
  const ceiling = isLogarithmic ? 100 ** Math.max(1, Math.ceil(Math.log10(most) / 2)) : (top ?? Math.ceil(most / power) * power);
  const span = Math.max(60, Math.ceil(((points[0]?.ago ?? 0) - 2) / 60) * 60);
  /** @param {number} value */
  const y = (value) => low - (low - high) * (isLogarithmic ? Math.log(Math.max(1, value)) / Math.log(ceiling) : value / ceiling);
  /** @param {number} ago */
  const x = (ago) => right - (right - left) * Math.min(1, ago / span);
  const ticks = isLogarithmic ? [1, Math.sqrt(ceiling), ceiling] : [0, ceiling / 2, ceiling];
  const drawing = make(
    "svg",
    { viewBox: "0 0 360 158", role: "img", "aria-label": series.map(([, label]) => label).join(" and ") },
    ...ticks.flatMap((tick) => [
      make("line", { x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      make("text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
    ]),
    make("text", { x: left, y: 154 }, `${span / 60} min ago`),
    make("text", { x: right, y: 154, "text-anchor": "end" }, "now"),
    ...series.map(([name], index) =>
      make("polyline", { class: `series-${index}`, points: points.map((it) => `${x(it.ago)},${y(it[name])}`).join(" ") }),
    ),
  );
  const legend = series.map(([name, label], index) =>
    make("span", { class: `series-${index}` }, `${index ? "╍" : "━"} ${label} ${format(points.at(-1)?.[name] ?? 0)}`),
  );
  find(id).replaceChildren(drawing, make("figcaption", {}, ...legend));
}

/**
 * @param {string} id
 * @param {string[]} texts The heads of the columns of text.
 * @param {string[]} numbers The heads of the columns of numbers, which follow them.
 * @param {string[][]} rows
 */
function table(id, texts, numbers, rows) {
  // Someone may be copying a key.
  const selection = document.getSelection();
  if (selection?.isCollapsed === false && find(id).contains(selection.anchorNode)) return;
  /** @type {(tag: string, cells: string[]) => Node} */
  const row = (tag, cells) =>
    make("tr", {}, ...cells.map((cell, index) => make(tag, index < texts.length ? {} : { class: "number" }, short(cell))));
  const all = [row("th", [...texts, ...numbers]), ...rows.map((cells) => row("td", cells))];
  find(id).replaceChildren(...(rows.length ? all : [make("caption", {}, "None.")]));
}

/**
 * What is wrong and what to change, or nothing.
 * @param {Status} status
 */
function trouble({ error, lag, window, slowest, pending, letterCount }) {
  if (error) return `Updates cannot be stored, and the oldest has waited ${seconds(lag)}: ${error}`;
  if (lag > window + 2) {
    const cause = slowest && slowest.lag > lag * 0.9 ? `record ${short(slowest.record[1])} of table ${slowest.record[0]}` : null;
    if (cause && slowest && slowest.window > window) {
      return `The store is ${seconds(lag)} behind: it answers busy for ${cause}. Find who else writes or locks that record, and widen its table's window.`;
    }
    if (cause && pending < 1000) {
      return `The store is ${seconds(lag)} behind on ${cause}. See whether that record is large, and split or cap its fields.`;
    }
    return `The store is ${seconds(lag)} behind, with ${count(pending)} records pending. Widen the window, or raise max_in_flight or max_writes_per_second.`;
  }
  return letterCount ? `The store keeps up, but it has refused ${count(letterCount)} change(s) for good. See the dead letters.` : null;
}

/** @param {string | null} problem */
function judge(problem) {
  find("verdict").textContent = problem ?? "The store keeps up.";
  find("verdict").className = problem ? "bad" : "";
}

/** @param {Status} status */
function show(status) {
  const { points, hot, large, letters } = status;
  const [updates, writes] = [points.at(-1)?.updates ?? 0, points.at(-1)?.writes ?? 0];
  const figures = {
    "Updates a second": count(updates),
    "Writes a second": count(writes),
    "Oldest unstored": seconds(status.lag),
    "Pending records": count(status.pending),
    "Widened windows": count(status.widened),
    "Dead letters": count(status.letterCount),
  };
  judge(trouble(status));
  find("store").textContent = status.store;
  find("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value))),
  );
  chart("traffic", points, [["updates", "updates/s"], ["writes", "writes/s"]], count, { isLogarithmic: true });
  chart("lag", points, [["lag", "oldest unstored update"]], seconds, {});
  chart("fill", points, [["memory", "memory"], ["journal", "journal"]], percent, { top: 100 });
  const measure = /** @type {HTMLSelectElement} */ (find("measure")).value;
  table("hot", ["Table", "Key"], ["A second", "Share", "Window", "Lag"],
    (hot[measure] ?? []).map((it) => [...it.record, count(it.rate), percent(it.share * 100), seconds(it.window), seconds(it.lag)]));
  table("large", ["Table", "Key"], ["Bytes", "Members", "Patch bytes"],
    large.map((it) => [...it.record, ...[it.bytes, it.members, it.patch].map((size) => (size ? count(size) : "–"))]));
  table("letters", ["Id", "Time", "Table", "Key", "Reason"], [],
    letters.map((it) => [String(it.id), it.time, ...it.record, it.reason]));
}

async function refresh() {
  try {
    // Without the password that the page's own address may hold, which fetch refuses.
    const address = new URL("status.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    show(await response.json());
  } catch (error) {
    judge(`The service does not answer, so these figures are old (${String(error)}).`);
  }
}

find("measure").addEventListener("change", refresh);
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
