import { type DeviceProfile, looksIntegrated, PACKED_DOTS } from "./profile.js";

export function isSoftwareAdapter({ info }: GPUAdapter, name = `${info.architecture} ${info.description}`): boolean {
  return info.isFallbackAdapter || /llvmpipe|SwiftShader|Basic Render/i.test(name);
}

export function adapterProfile(
  { info, features, limits }: GPUAdapter,
  device: string,
  language: WGSLLanguageFeatures,
): DeviceProfile {
  const numbers: Record<string, number> = {};
  // The limits are accessors on the prototype, which Object.entries does not see.
  for (const name in limits) {
    const value = limits[name as keyof GPUSupportedLimits];
    if (typeof value === "number") numbers[name] = Math.min(value, Number.MAX_SAFE_INTEGER);
  }
  // A browser tells little more than the architecture.
  const description = `${info.vendor} ${info.device || info.architecture}${info.description && `, ${info.description}`}`;
  return {
    backend: "webgpu",
    device,
    description,
    ...(device.startsWith("gpu:") && { shared_memory: looksIntegrated(description) }),
    capabilities: { exact_completion: true, transfers: true, collectives: true },
    features: [...features, ...(language.has(PACKED_DOTS) ? [PACKED_DOTS] : [])].sort(),
    limits: numbers,
  };
}
