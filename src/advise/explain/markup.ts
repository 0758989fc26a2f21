import { formatBytes } from "../../host/text.js";

/** What the pages of `explain` are made of. */

/** Markup that is already escaped. */
export class Markup {
  constructor(readonly text: string) {}
}

export type Content = Markup | string | number | false | readonly Content[];

function render(content: Content): string {
  if (content instanceof Markup) return content.text;
  if (Array.isArray(content)) return content.map(render).join("");
  return content === false ? "" : String(content).replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** Every value is escaped unless it came from this tag, so a model's or a plan's text can only ever be text. */
export function html(strings: TemplateStringsArray, ...values: Content[]): Markup {
  return new Markup(strings.reduce((text, part, index) => text + render(values[index - 1]) + part));
}

/** For an element of the class `explanation`. Kinds of memory have the colours k, and kinds of block the colours b. */
export const STYLE = new Markup(`
.explanation { --k0: #3b6fb6; --k1: #d9822b; --k2: #3a9a6b; --k3: #9467bd; --k4: #8c8c8c; --over: light-dark(#b3261e, #ff8a80);
  --b0: #17a2b8; --b1: #c9b21c; --b2: #e377c2; --b3: #8c564b; --b4: #bfc8e6; overflow-wrap: anywhere;
  h2 { margin: 1.75rem 0 0.5rem; } h3 { margin: 1rem 0 0.25rem; font-size: 1rem; } p { margin: 0.25rem 0; }
  table { border-collapse: collapse; }
  th, td { text-align: left; vertical-align: top; padding: 0.15rem 1rem 0.15rem 0; overflow-wrap: break-word; }
  th + td { overflow-wrap: anywhere; } th { white-space: nowrap; }
  td.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
  figure { margin: 0.5rem 0; } svg { width: 100%; display: block; outline: 1px solid #8888; }
  .scale { display: flex; justify-content: space-between; font-size: 0.85rem; }
  .limit { stroke: CanvasText; stroke-width: 3; } .over { color: var(--over); font-weight: 600; }
  .life { stroke: Canvas; stroke-width: 0.5; } .life, .limit { vector-effect: non-scaling-stroke; }
  .key { display: inline-block; margin-right: 1em; } dt { font-weight: 600; } dd { margin: 0 0 0.4rem; }
  .swatch { display: inline-block; width: 0.8em; height: 0.8em; margin-right: 0.5em; }
  @media (max-width: 480px) { .exact { display: none; } }
}`);

export const WIDTH = 960;
export const round = (value: number): number => Math.round(value * 100) / 100;
const COLOURS = 5;
export const swatch = (colour: number, palette = "k"): Markup =>
  html`<span class="swatch" style="background: var(--${palette}${colour % COLOURS})"></span>`;

export function table(rows: readonly (readonly [Content, Content])[]): Markup {
  return html`<table>${rows.map(([label, value]) => html`<tr><th>${label}</th><td>${value}</td></tr>`)}</table>`;
}

export function sizeRow(label: Content, bytes: number): Markup {
  return html`<tr><td>${label}</td><td class="number">${formatBytes(bytes)}</td>
    <td class="number exact">${bytes.toLocaleString("en-US")} B</td></tr>`;
}

/** It stretches to the page's width. Its labels are outside it, so that they keep their size. */
export function picture(height: number, description: string, shapes: Content, scale: readonly string[]): Markup {
  return html`<figure tabindex="0" aria-label="${description}">
    <svg viewBox="0 0 ${WIDTH} ${height}" height="${height}" preserveAspectRatio="none" aria-hidden="true">${shapes}</svg>
    <div class="scale">${scale.map((label) => html`<span>${label}</span>`)}</div></figure>`;
}

export interface BarPart {
  readonly label: string;
  readonly bytes: number;
  readonly colour: number;
}

/** Parts of a device's memory side by side, against its limit. */
export function barPicture(
  parts: readonly BarPart[],
  total: number,
  limit: number | null,
  description: string,
): Markup {
  // A limit far above the need would squeeze the parts out of sight, so then it is left out.
  const scale = limit !== null && limit <= 4 * total ? Math.max(limit, total) : total;
  let used = 0;
  const boxes = parts.map(({ label, bytes, colour }) => {
    const [x, width] = [used, bytes].map((own) => round((WIDTH * own) / scale));
    used += bytes;
    const title = html`<title>${label}: ${formatBytes(bytes)}</title>`;
    return html`<rect x="${x}" width="${width}" height="40" fill="var(--k${colour % COLOURS})">${title}</rect>`;
  });
  const at = limit !== null && limit < total && round((WIDTH * limit) / scale);
  const line = at !== false && html`<line class="limit" x1="${at}" x2="${at}" y2="40"/>`;
  const sizes = parts.map(({ label, bytes }) => `${label} ${formatBytes(bytes)}`).join(", ");
  const note = line ? [`the line is the limit of ${formatBytes(limit as number)}`] : [];
  return picture(40, `${description}: ${sizes}`, [boxes, line], ["0", ...note, formatBytes(scale)]);
}

/** One page that needs no script, font or other file. */
export function page(title: string, body: Markup): string {
  return html`<!doctype html>
<html lang="en">
<head>
  <meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
  <meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
  <title>${title}</title>
  <style>:root { color-scheme: light dark; }
  body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2rem auto; padding: 0 1rem; }${STYLE}</style>
</head>
<body>
  <main class="explanation"><h1>${title}</h1>${body}</main>
</body>
</html>
`.text;
}
