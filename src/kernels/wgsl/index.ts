import type { KernelDescription } from "../kernel.js";
import { attentionShader } from "./attention.js";
import { directLinearShader } from "./linear-direct.js";
import { tiledLinearShader } from "./linear-tiled.js";
import { convolutionShader, deltaShader } from "./recurrent.js";
import { routeShader } from "./route.js";
import { mapShader, reduceShader } from "./rowwise.js";
import { sampleShader } from "./sample.js";
import type { WgslKernel } from "./shader.js";

export function generateWgsl(kernel: KernelDescription): WgslKernel {
  switch (kernel.kind) {
    case "map":
      return mapShader(kernel);
    case "reduce":
      return reduceShader(kernel);
    case "linear":
      return kernel.geometry.style === "direct"
        ? directLinearShader(kernel, kernel.geometry)
        : tiledLinearShader(kernel, kernel.geometry);
    case "attention":
      return attentionShader(kernel);
    case "route":
      return routeShader(kernel);
    case "convolution":
      return convolutionShader(kernel);
    case "delta":
      return deltaShader(kernel);
    case "sample":
      return sampleShader(kernel);
  }
}
