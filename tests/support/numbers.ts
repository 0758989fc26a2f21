/** max |difference| / max |expected|. It is NaN, and so below no bound, if any value is NaN or the lengths differ. */
export function relativeError(actual, expected) {
  if (actual.length !== expected.length) return Number.NaN;
  let [difference, largest] = [0, 0];
  for (let index = 0; index < expected.length; index++) {
    difference = Math.max(difference, Math.abs(actual[index] - expected[index]));
    largest = Math.max(largest, Math.abs(expected[index]));
  }
  return difference === 0 ? 0 : difference / largest;
}

export function seededRandom(seed) {
  let state = Math.imul(seed + 1, 2654435761) >>> 0;
  const next = () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return (Math.imul(state ^ (state >>> 15), 2246822519) >>> 0) / 2 ** 32;
  };
  const integer = (least, most) => least + Math.floor(next() * (most - least + 1));
  return {
    next,
    integer,
    pick: (items) => items[integer(0, items.length - 1)],
    /**
     * Rows that rounding to 8 bits keeps exactly, whether a scale serves 16 values or 32. Each block has a scale of its own.
     * One of its halves has all 255 levels; the other has a lower peak, and so only that, its negative and 0.
     */
    levels(rows, depth) {
      const values = new Float32Array(rows * depth);
      for (let row = 0; row < rows; row++) {
        for (let start = 0; start < depth; start += 32) {
          const [scale, lower] = [2 ** -integer(7, 13), integer(20, 100)];
          const full = depth - start > 16 ? integer(0, 1) : 0;
          for (let at = 0; at < Math.min(32, depth - start); at++) {
            const level = at >> 4 !== full ? lower * integer(-1, 1) : at % 16 === 0 ? 127 : integer(-127, 127);
            values[row * depth + start + at] = level * scale;
          }
        }
      }
      return values;
    },
    floats: (count, scale = 1) => Float32Array.from({ length: count }, () => (2 * next() - 1) * scale),
  };
}
