import { formatBytes } from "../../host/text.js";
import { isError } from "../../plan/diagnostic.js";
import { type Explanation, foldMatrices, foldSchedule, MEMORY_KINDS, variantLabel } from "./explanation.js";
import {
  barPicture,
  type Content,
  html,
  type Markup,
  page,
  picture,
  round,
  sizeRow,
  swatch,
  table,
  WIDTH,
} from "./markup.js";
import { summaryRows } from "./text.js";

export function budgetPicture({ memory }: Explanation): Markup {
  const { device_bytes: total, device_limit_bytes: limit } = memory;
  const parts = MEMORY_KINDS.map(([key, label], colour) => ({ label, bytes: memory[key], colour }));
  const againstLimit =
    limit === null
      ? "with no limit stated"
      : total > limit
        ? html`<span class="over">${formatBytes(total - limit)} over the limit of ${formatBytes(limit)}</span>`
        : `of a limit of ${formatBytes(limit)}`;
  return html`
    <p>${formatBytes(total)} on the device, ${againstLimit}.</p>${barPicture(parts, total, limit, "Device memory")}
    <table>
      ${parts.map(({ label, bytes, colour }) => sizeRow([swatch(colour), label], bytes))}
      ${sizeRow(html`<b>device</b>`, total)}
      ${sizeRow("host, at most", memory.host_bytes)}
      ${sizeRow("checkpoint on disk", memory.disk_bytes)}
    </table>`;
}

const TERMS = {
  weights: "The model's parameters, in the format that the device holds them in.",
  state: "What a sequence keeps between tokens, mostly its keys and values. It grows with the context and the batch.",
  arena: "Room that a step's temporary values share. It grows with the prefill chunk.",
  tables: "Constants that are computed at load, such as the angles of rotary position embeddings.",
  "prefill, decode": "Reading the prompt, many tokens at once; and writing the reply, one token at a time.",
  dispatches: "Launches of a kernel on the device. Each has a fixed cost, so fewer are faster.",
};

export const GLOSSARY = html`<dl>${Object.entries(TERMS).map(([term, meaning]) => html`<dt>${term}</dt><dd>${meaning}</dd>`)}</dl>`;

const BLOCKS = ["attention", "mlp", "embedding", "head", "other"];
const [HEIGHT, MOST_LISTED] = [200, 10];

/** Dispatches across, addresses up. Arena regions are stacked, each above the one before, and the height is the whole arena's. */
function lifetimePicture(variant: Explanation["variants"][number], arenaBytes: number): Markup {
  const { schedule, lifetimes } = variant;
  const starts = new Map<string, number>();
  let used = 0;
  for (const region of new Set(lifetimes.map((life) => life.region))) {
    starts.set(region, used);
    used += lifetimes.reduce(
      (end, life) => (life.region === region ? Math.max(end, life.offset + life.bytes) : end),
      0,
    );
  }
  const x = (step: number): number => round((WIDTH * step) / schedule.length);
  const high = (bytes: number): number => round((HEIGHT * bytes) / Math.max(1, arenaBytes));
  const described = ({ bytes, first, last }: (typeof lifetimes)[number]): string =>
    `${formatBytes(bytes)}, dispatches ${first} to ${last}`;
  const boxes = lifetimes.map((life) => {
    const { name, region, offset, bytes, first, last } = life;
    const colour = BLOCKS.findIndex((block) => block === "other" || name.split(" ")[0].endsWith(block));
    const place = html`x="${x(first)}" y="${round(HEIGHT - high((starts.get(region) ?? 0) + offset + bytes))}"`;
    const size = html`width="${round(x(last + 1) - x(first))}" height="${Math.max(1, high(bytes))}"`;
    return html`<rect class="life" ${place} ${size} fill="var(--b${colour})"><title>${name}: ${described(life)}</title></rect>`;
  });
  const largest = lifetimes.toSorted((a, b) => b.bytes - a.bytes).slice(0, MOST_LISTED);
  const share = `Its buffers take ${formatBytes(used)} of the arena's ${formatBytes(arenaBytes)}.`;
  return html`
    <h3>${variantLabel(variant)}</h3><p>${share}</p>
    ${picture(HEIGHT, `Buffer lifetimes in ${variant.phase}. ${share}`, boxes, ["dispatch 0", `dispatch ${schedule.length - 1}`])}
    <details><summary>The largest buffers in ${variant.phase}</summary>
    <ul>${largest.map((life) => html`<li>${life.name}: ${described(life)}</li>`)}</ul></details>`;
}

/** What the compiler made of the plan. */
export function programDetails(explanation: Explanation): Markup {
  const { weights, untransformed, fusions, variants, memory } = explanation;
  const lines = (items: readonly string[]): Content => items.map((item) => html`<div><code>${item}</code></div>`);
  const formats = table(
    weights.map(({ format, tensors, bytes }) => [format, `${tensors} tensors, ${formatBytes(bytes)}`]),
  );
  const rejected = fusions.rejected.map(({ block, op, reason }) => `${op} in ${block ?? "the graph"}: ${reason}`);
  return html`
  <h2>Arena</h2>
  <p>Each box is a buffer: its width is how long it lives, and its height its addresses. The room above them is the kernels' own
    scratch space, or is needed by another phase.</p>
  <p>${BLOCKS.map((block, colour) => html`<span class="key">${swatch(colour, "b")}${block}</span>`)}</p>
  ${variants.map((variant) => lifetimePicture(variant, memory.arena_bytes))}
  <h2>Weights</h2>${formats}
  ${table([["matrices", lines(foldMatrices(explanation))]])}
  ${untransformed.length > 0 && table([["stay float", lines(untransformed)]])}
  <h2>Schedule</h2><p>One dispatch a line. Ops joined by + are fused.</p>
  ${table(foldSchedule(variants[variants.length - 1].schedule).map(({ label, steps }) => [label, lines(steps)]))}
  ${rejected.length > 0 && table([["not fused", lines(rejected)]])}`;
}

export function explanationPage(explanation: Explanation, title: string): string {
  const errors = explanation.diagnostics
    .filter(isError)
    .map(({ message }) => html`<p class="over">Refused: ${message}</p>`);
  return page(
    title,
    html`${errors}${table(summaryRows(explanation))}<h2>Memory</h2>${budgetPicture(explanation)}${programDetails(explanation)}<h2>Terms</h2>${GLOSSARY}`,
  );
}
