import { readFileSync } from "node:fs";
import sharp from "sharp";
import { expect, it, vi } from "vitest";
import { digestBytes } from "../src/host/digest.js";
import { decoded, imageFileOf } from "../src/models/media/images/file.js";
import { resized } from "../src/models/media/images/resize.js";
import { openRecording, samplesOf } from "../src/models/media/speech/recording.js";
import { logMel } from "../src/models/media/speech/spectrogram.js";
import { nodeHost } from "../src/node/host.js";
import speech from "./fixtures/speech.json";
import vision from "./fixtures/vision.json";
import { chirp, dataUrl, imageBytes, sampled, sized, soundPath } from "./support/media.js";
import { relativeError } from "./support/numbers.js";

const pace = async () => {};
const pixelsOf = async (source) => decoded(nodeHost, imageFileOf(source, "it"), pace);

it.each(Object.entries(vision.images))(
  "%s has the pixels that transformers loads",
  async (name, { width, height, sha256 }) => {
    const image = await pixelsOf(dataUrl(name));
    expect({ width: image.width, height: image.height, sha256: digestBytes(image.data) }).toEqual({
      width,
      height,
      sha256,
    });
  },
);

it("resizes to transformers' pixels, with each filter", async () => {
  const image = await pixelsOf(imageBytes("wide.png"));
  for (const { resample, sha256, ...size } of vision.resizes)
    expect(digestBytes((await resized(image, size, resample, pace)).data), JSON.stringify([resample, size])).toBe(
      sha256,
    );
});

it("reads a PNG of 16 bits", async () => {
  const deep = await sharp(imageBytes("wide.png")).toColourspace("rgb16").png().toBuffer();
  expect(digestBytes((await pixelsOf(deep)).data)).toBe(vision.images["wide.png"].sha256);
});

it.each([
  ["a path", "/etc/hostname", /data URL/],
  ["a URL", "http://example.invalid/a.png", /data URL/],
  ["broken base64", "data:image/png;base64,%%", /base64/],
  ["an SVG", Buffer.from("<svg xmlns='http://www.w3.org/2000/svg' width='9' height='9'/>"), /is not a PNG/],
  ["nothing", Buffer.alloc(0), /is not a PNG/],
  ["a cut header", imageBytes("tall.jpg").subarray(0, 30), /cut short/],
  ["too many pixels", sized(10000, 10000), /10000 by 10000/],
  ["too long a side", sized(1, 2 ** 20), /on a side/],
  ["too many bytes", Buffer.concat([imageBytes("wide.png"), Buffer.alloc(2 ** 25)]), /larger than 32/],
])("refuses %s as an image, with no decoding", (_, source, message) => {
  expect(() => imageFileOf(source, "it")).toThrow(message);
});

it.each(["wide.png", "tall.jpg", "progressive.jpg", "lossy.webp"])(
  "refuses %s wherever it is cut, with no decoding, and takes bytes after its end",
  async (name) => {
    const bytes = imageBytes(name);
    for (let length = 12; length < bytes.length; length++)
      expect(() => imageFileOf(bytes.subarray(0, length), "it"), `at ${length}`).toThrow("cut short");
    expect(await pixelsOf(Buffer.concat([bytes, Buffer.alloc(99, 7)]))).toEqual(await pixelsOf(bytes));
  },
);

it("does not take a thumbnail's end for a JPEG's", () => {
  const bytes = imageBytes("tall.jpg");
  const segment = Buffer.from([0xff, 0xe3, 0, 6, 0xff, 0xd8, 0xff, 0xd9]);
  const whole = Buffer.concat([bytes.subarray(0, 2), segment, bytes.subarray(2)]);
  expect(imageFileOf(whole, "it").width).toBe(vision.images["tall.jpg"].width);
  expect(() => imageFileOf(whole.subarray(0, -20), "it")).toThrow("end of the image is missing");
});

it("refuses a cut GIF, and a PNG whose pixels are damaged", async () => {
  const [gif, damaged] = [imageBytes("still.gif"), Buffer.from(imageBytes("wide.png")).fill(0xff, 100, 2000)];
  for (const bytes of [gif.subarray(0, 0.5 * gif.length), gif.subarray(0, 0.9 * gif.length), damaged])
    await expect(pixelsOf(bytes)).rejects.toThrow("cut short or damaged");
});

async function heardIn(source) {
  const pieces = [];
  for await (const piece of samplesOf(nodeHost, await openRecording(nodeHost, source), pace)) pieces.push(...piece);
  return Float32Array.from(pieces);
}

const SOUNDS = {
  "law.wav": 0.03,
  "deep.wav": 1e-3,
  "stereo.mp3": 0.07,
  "low.mp3": 0.03,
  "surround.flac": 1e-3,
  "vorbis.ogg": 0.05,
  "opus.ogg": 0.05,
  "flac.ogg": 1e-3,
};

it.each(Object.entries(SOUNDS))("%s is heard as its channels' mean, at the right times", async (name, tolerance) => {
  const [heard, { samples }] = [await heardIn(soundPath(name)), sampled(chirp, 0.5)];
  expect(Math.abs(heard.length - samples.length)).toBeLessThan(2);
  expect(relativeError(heard.subarray(0, 7990), samples.subarray(0, 7990))).toBeLessThan(tolerance);
  expect(await heardIn(new Blob([readFileSync(soundPath(name))]))).toEqual(heard);
});

it.each(Object.keys(SOUNDS))("refuses %s once it is cut, with no decoding", async (name) => {
  const [bytes, decode] = [readFileSync(soundPath(name)), vi.spyOn(nodeHost, "decodeAudio")];
  for (const length of [20, bytes.length >> 1, 0.85 * bytes.length])
    await expect(heardIn(bytes.subarray(0, length)), `at ${length}`).rejects.toThrow(
      length > 20 ? "cut short" : /cut short|is not a/,
    );
  expect(decode).not.toHaveBeenCalled();
});

it.each([8000, 22050, 44101, 96000])(
  "resamples from %i, and what the model's rate cannot hold does not fold back",
  async (rate) => {
    const high = rate > 20000 ? 0.5 : 0;
    const heard = await heardIn(sampled((time) => chirp(time) + high * Math.sin(2 * Math.PI * 9000 * time), 0.6, rate));
    expect(relativeError(heard.subarray(100, 9000), sampled(chirp, 0.6).samples.subarray(100, 9000))).toBeLessThan(
      2e-3,
    );
  },
);

it("loses no frame of a long FLAC file", async () => {
  expect(await heardIn(soundPath("silence.flac"))).toHaveLength(60 * 16000);
});

const editedWav = (edit) => {
  const bytes = readFileSync(soundPath("voice.wav"));
  edit(bytes);
  return bytes;
};

it("reads a WAV file that was written to a pipe", async () => {
  for (const size of [0, 0x7ffff000, 0xffffffff])
    expect(await heardIn(editedWav((bytes) => bytes.writeUInt32LE(size, 40)))).toEqual(
      await heardIn(soundPath("voice.wav")),
    );
});

it.each([
  ["an image", imageBytes("tall.jpg"), /is not a WAV/],
  ["nothing", new Uint8Array(), /is not a WAV/],
  ["a number", 3, /must be a path/],
  ["a missing file", soundPath("none.wav"), /no such file/],
  ["too many seconds", editedWav((bytes) => bytes.writeUInt32LE(1, 28)), /longer than the limit of 21600/],
  ["a rate of 1", editedWav((bytes) => bytes.writeUInt32LE(1, 24)), /sample rate of 1,/],
  ["no channels", editedWav((bytes) => bytes.writeUInt16LE(0, 22)), /damaged|cannot be decoded/],
  ["an unknown codec", editedWav((bytes) => bytes.writeUInt16LE(85, 20)), /cannot be decoded/],
  ["a NaN", sampled(() => Number.NaN, 0.1), /not a finite number/],
])("refuses %s as a recording", async (_, source, message) => {
  await expect(heardIn(source)).rejects.toThrow(message);
});

it("gives transformers' spectrogram", async () => {
  const codes = new Int16Array(new Uint8Array(readFileSync(soundPath("voice.wav"))).buffer, 44);
  expect(
    relativeError(
      await logMel(
        Float32Array.from(codes, (code) => code / 2 ** 15),
        100,
        20,
        pace,
      ),
      speech.spectrogram,
    ),
  ).toBeLessThan(1e-4);
});
