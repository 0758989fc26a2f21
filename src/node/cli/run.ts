import { openTensorFile } from "../../engine/graphs/open-graph.js";
import { loadGraph } from "../../engine/load.js";
import { formatShape, sameShape } from "../../graph/dim.js";
import { dtypeOf } from "../../graph/format.js";
import { readParam, type TensorValue } from "../../graph/param.js";
import { PlanrunError } from "../../host/errors.js";
import { printable, quote } from "../../host/text.js";
import { tensorFileBytes } from "../../models/tensor-file.js";
import { saveFile } from "../files.js";
import { nodeHost } from "../host.js";
import { isSilentRank } from "../mpi/launcher.js";
import { printJson } from "./terminal.js";
import { type ModelFlags, withStatus } from "./with-session.js";

interface RunFlags extends ModelFlags {
  readonly params?: string;
  readonly inputs?: string;
  readonly outputs: string;
  readonly json?: boolean;
}

export function runCommand(plan: string, { model, locked, params, inputs, outputs, json }: RunFlags): Promise<void> {
  return withStatus(async (reporting, status) => {
    const tensors = inputs === undefined ? [] : await openTensorFile(nodeHost, inputs);
    const session = await loadGraph(nodeHost, plan, { model, locked, params, ...reporting });
    try {
      const { signature } = session;
      const given = new Map<string, TensorValue>();
      for (const [name, tensor] of tensors) {
        const { format, shape } = tensor;
        const param = signature.params.get(name);
        const wanted = param ?? signature.inputs.get(name);
        if (wanted && (wanted.dtype !== dtypeOf(format) || (param && !sameShape(param.shape, shape)))) {
          const types = `${dtypeOf(format)}${formatShape(shape)} in ${inputs}, and the graph wants ${wanted.dtype}${formatShape(wanted.shape)}`;
          throw new PlanrunError("input_invalid", `the ${wanted.leaf.kind} ${quote(name)} is ${types}`);
        }
        if (param) session.setParam(name, await readParam(tensor));
        else given.set(name, { shape, data: await readParam(tensor) });
      }
      const results = Object.entries(await session.run(Object.fromEntries(given))).map(([name, { shape, data }]) => ({
        name,
        dtype: signature.outputs.get(name)?.dtype ?? "f32",
        shape,
        values: () => data,
      }));
      if (isSilentRank()) return;
      await saveFile(outputs, tensorFileBytes(results));
      status.clear();
      const { device, fallbacks, stats } = session;
      if (json) printJson({ outputs: results, device, fallbacks, stats });
      else
        for (const { name, dtype, shape } of results)
          console.error(printable(`${name}: ${dtype}${formatShape(shape)}`));
    } finally {
      await session.dispose();
    }
  });
}
