// Run by Deno, whose WebGPU is wgpu. Prints the report of the browser build's doctor. Its argument is the geometries, as JSON.
import { doctor } from "../../dist/web/planrun.js";

const device = { backend: "webgpu", device: "software:0" };
const profile = { devices: [{ ...device, geometries: JSON.parse(globalThis.Deno.args[0]) }] };
console.log(JSON.stringify(await doctor({ device, profile, rates: false })));
globalThis.Deno.exit(0);
