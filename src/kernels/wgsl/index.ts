import { PATH_FEATURES, withPaths } from "../../host/profile.js";
import type { KernelDescription, LinearKernel } from "../kernel.js";
import { attentionShader } from "./attention.js";
import { directLinearShader } from "./linear-direct.js";
import { integerLinearShader, suitsPackedDots } from "./linear-integer.js";
import { tiledLinearShader } from "./linear-tiled.js";
import { probeShader } from "./probe.js";
import { convolutionShader, deltaShader } from "./recurrent.js";
import { routeShader } from "./route.js";
import { mapShader, reduceShader } from "./rowwise.js";
import { sampleShader } from "./sample.js";
import type { WgslKernel } from "./shader.js";

function linearShader(kernel: LinearKernel, features: readonly string[]): WgslKernel {
  const geometry = withPaths(kernel.geometry, (path) => features.includes(PATH_FEATURES[path]));
  if (geometry.style === "direct") return directLinearShader(kernel, geometry);
  return (geometry.packed_dots && suitsPackedDots(kernel) ? integerLinearShader : tiledLinearShader)(kernel, geometry);
}

/** A kernel takes an optional path only if `features` allow it. Its buffers are the same either way. */
export function generateWgsl(kernel: KernelDescription, features: readonly string[]): WgslKernel {
  switch (kernel.kind) {
    case "map":
      return mapShader(kernel);
    case "reduce":
      return reduceShader(kernel);
    case "linear":
      return linearShader(kernel, features);
    case "attention":
      return attentionShader(kernel);
    case "route":
      return routeShader(kernel);
    case "convolution":
      return convolutionShader(kernel);
    case "delta":
      return deltaShader(kernel);
    case "probe":
      return probeShader(kernel);
    case "sample":
      return sampleShader(kernel);
  }
}
