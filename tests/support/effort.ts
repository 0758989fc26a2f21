/** `npm run test:long` runs some of the quick tests again, with all their cases. */
export const THOROUGH = process.env.PLANRUN_TEST_THOROUGH === "1";

export const runs = (quick, thorough) => (THOROUGH ? thorough : quick);

/** Each case takes a WebGPU driver seconds to compile, so the quick tests deal cases round to its engines. CI runs them all. */
export const shareOf = (cases, { name, seed }, parts) =>
  THOROUGH || !name.includes("webgpu") ? cases : cases.filter((_, index) => index % parts === seed % parts);
