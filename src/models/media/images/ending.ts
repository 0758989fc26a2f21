/** Whether an image file reaches the end that its format marks. Nothing is decoded. */

const IEND = 0x49454e44;
const [MARKER, START_OF_SCAN, END_OF_IMAGE] = [0xff, 0xda, 0xd9];

/** After the signature, each chunk is a length, a type, that many bytes and a checksum. */
function pngEnds(file: DataView): boolean {
  for (let at = 8; at + 12 <= file.byteLength; at += 12 + file.getUint32(at))
    if (file.getUint32(at + 4) === IEND) return true;
  return false;
}

/** The segments before the first scan are skipped, since a thumbnail among them has an end of its own. */
function jpegEnds(bytes: Uint8Array): boolean {
  let scan = 2;
  // A marker may follow any number of 0xff. Stray bytes end the walk early, which leaves a doubt to the decoder.
  while (bytes[scan] === MARKER && bytes[scan + 1] !== START_OF_SCAN)
    scan += bytes[scan + 1] === MARKER ? 1 : 2 + ((bytes[scan + 2] << 8) | bytes[scan + 3]);
  for (let at = bytes.length - 1; at > scan; at--)
    if (bytes[at] === END_OF_IMAGE && bytes[at - 1] === MARKER) return true;
  return false;
}

/** A GIF is left to its decoder: only its first frame is needed. */
export function isCut(bytes: Uint8Array, type: string | undefined): boolean {
  const file = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  if (type === "png") return !pngEnds(file);
  if (type === "jpg") return !jpegEnds(bytes);
  return type === "webp" && 8 + file.getUint32(4, true) > bytes.length;
}
