import { fromBase64 } from "@exodus/bytes/base64.js";
import { imageMeta } from "image-meta";
import { messageOf, PlanrunError } from "../../../host/errors.js";
import type { Host } from "../../../host/host.js";
import type { Pace } from "../../../host/pace.js";
import { formatBytes } from "../../../host/text.js";
import { isCut } from "./ending.js";

/** An image as a caller gives it, what its header says, and its decoding. */

/** The bytes of a PNG, JPEG, WebP or GIF file, or a data URL of them. No path or other URL is ever opened. */
export type ImageSource = Uint8Array | ArrayBuffer | string;

export interface Size {
  readonly width: number;
  readonly height: number;
}

/** Three bytes for each pixel, row by row. */
export interface Rgb extends Size {
  readonly data: Uint8Array;
}

export interface ImageFile extends Size {
  /** For messages. */
  readonly label: string;
  readonly bytes: Uint8Array;
}

/** A phone's largest photographs have fewer. */
export const MAX_IMAGE_PIXELS = 2 ** 26;
/** WebP's own limit. */
const MAX_IMAGE_SIDE = 2 ** 14;
/** Of all the images of a prompt, so that its record, which holds them, can be read again. */
export const MAX_IMAGE_BYTES = 32 * 2 ** 20;

const SIGNATURE = /^(\x89PNG|\xff\xd8\xff|RIFF.{4}WEBP|GIF8)/s;
const DATA_URL = /^data:[\w/+.;=-]{0,200};base64,/i;

const isImage = (bytes: Uint8Array): boolean => SIGNATURE.test(String.fromCharCode(...bytes.subarray(0, 12)));

function refuse(label: string, reason: string, hint?: string): never {
  throw new PlanrunError("input_invalid", `${label} ${reason}`, { hint });
}

function bytesIn(source: ImageSource, label: string): Uint8Array {
  if (source instanceof Uint8Array) return source;
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  const [head] = (typeof source === "string" && DATA_URL.exec(source)) || [];
  if (!head) refuse(label, "must be a file's bytes, or a data URL in base64", "no other URL or path is opened");
  const decode = (text: string): Uint8Array => {
    try {
      return fromBase64(text.replace(/\s+/g, ""), { padding: "both" });
    } catch {
      return refuse(label, "is not valid base64");
    }
  };
  // A file of another type is known by its start.
  const start = decode(
    source
      .slice(head.length, head.length + 64)
      .replace(/\s+/g, "")
      .slice(0, 16),
  );
  return isImage(start) ? decode(source.slice(head.length)) : start;
}

/** Decodes no pixel. */
export function imageFileOf(source: ImageSource, label: string): ImageFile {
  const bytes = bytesIn(source, label);
  if (bytes.length > MAX_IMAGE_BYTES) refuse(label, `is larger than ${formatBytes(MAX_IMAGE_BYTES)}`);
  if (!isImage(bytes)) refuse(label, "is not a PNG, JPEG, WebP or GIF file");
  let header: Partial<ReturnType<typeof imageMeta>>;
  try {
    header = imageMeta(bytes);
  } catch {
    header = {};
  }
  const { type, width, height, orientation = 1 } = header;
  if (!width || !height) refuse(label, "is cut short or damaged: its header has no size");
  if (width * height > MAX_IMAGE_PIXELS || Math.max(width, height) > MAX_IMAGE_SIDE)
    refuse(
      label,
      `has ${width} by ${height} pixels, and the most is ${MAX_IMAGE_PIXELS}, or ${MAX_IMAGE_SIDE} on a side`,
    );
  if (isCut(bytes, type)) refuse(label, "is cut short: the end of the image is missing");
  // EXIF's orientations from 5 on are turned by a quarter.
  return { label, bytes, ...(orientation >= 5 ? { width: height, height: width } : { width, height }) };
}

/** What is transparent shows white, as in transformers. */
export async function decoded(host: Host, { label, bytes }: ImageFile, pace: Pace): Promise<Rgb> {
  const { width, height, channels, areInks, data } = await host
    .decodeImage(bytes, MAX_IMAGE_PIXELS)
    .catch((error: unknown) => refuse(label, `is cut short or damaged: ${messageOf(error).split("\n")[0]}`));
  if (channels === 3) return { width, height, data };
  // In place, since a pixel's three bytes lie no later than its four.
  for (let row = 0; row < height; row++) {
    for (let pixel = row * width; pixel < (row + 1) * width; pixel++) {
      const fourth = data[4 * pixel + 3];
      for (let channel = 0; channel < 3; channel++) {
        const value = data[4 * pixel + channel];
        data[3 * pixel + channel] = areInks
          ? Math.round(((255 - value) * (255 - fourth)) / 255)
          : 255 - Math.round(((255 - value) * fourth) / 255);
      }
    }
    await pace();
  }
  return { width, height, data: data.subarray(0, 3 * width * height) };
}
