import { gpus as realGpus } from "../../src/node/gpu.js";
import { nodeHost } from "../../src/node/host.js";

/**
 * The Node host, with its WebGPU devices in reach. `buffers` holds those created and not yet destroyed, as WebGPU sees
 * it. `sabotage` maps a device method to a function that rewrites its descriptor.
 */
export function watchedHost(sabotage = {}) {
  const devices = [];
  const buffers = new Set();
  const wrap = (owner, method, around) => {
    const original = owner[method].bind(owner);
    Object.defineProperty(owner, method, { configurable: true, value: (argument) => around(original, argument) });
    return owner;
  };
  const watchBuffer = (buffer) => {
    buffers.add(buffer);
    return wrap(buffer, "destroy", (destroy) => buffers.delete(buffer) && destroy());
  };
  const watchDevice = (device) => {
    devices.push(device);
    for (const [method, rewrite] of Object.entries(sabotage))
      wrap(device, method, (call, descriptor) => call(rewrite(descriptor)));
    return wrap(device, "createBuffer", (create, descriptor) => watchBuffer(create(descriptor)));
  };
  const gpus = async () => {
    const { adapters, advice } = await realGpus();
    const watched = adapters.map(({ profile, requestAdapter }) => ({
      profile,
      requestAdapter: async () =>
        wrap(await requestAdapter(), "requestDevice", async (request, descriptor) =>
          watchDevice(await request(descriptor)),
        ),
    }));
    return { adapters: watched, advice };
  };
  return { host: { ...nodeHost, gpus }, devices, buffers };
}
