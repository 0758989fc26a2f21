import { elementCount, isConcrete, type Shape } from "../graph/dim.js";
import type { DType } from "../graph/format.js";
import { canonicalJson, digestText } from "../host/digest.js";
import { PlanrunError } from "../host/errors.js";
import { PHASES, type Phase } from "../host/geometry.js";
import { demandAmong, demandCount, demandKeys } from "../host/options.js";
import type { DeviceProfile } from "../host/profile.js";
import type { HostedAotCache } from "./aot-cache.js";
import type { Binding } from "./binding.js";
import { dataOf, type Module } from "./modules.js";
import type { KernelDispatch } from "./passes/legalize.js";
import { COMPILE_KEYS, type CompileOptions, CompilePipeline, type LowerOptions } from "./pipeline.js";
import type { BindingManifest, Program } from "./program.js";
import { paramEntries } from "./schedule/specialize.js";
import type { LirTemplate } from "./schedule/template.js";
import { profileOf, type TargetDevice } from "./target.js";
import type { Transformation } from "./transformation.js";

export type ModelCompileOptions = CompileOptions & LowerOptions;

/** One variant of a model. For a `Graph`, `batch` and `sequence` are the values of the dims of those names. */
export interface Component {
  readonly batch: number;
  readonly sequence: number;
  readonly phase: Phase;
  readonly kernelDispatch?: KernelDispatch;
  readonly weightFormat?: Transformation;
  /** `lazy`, the default, compiles this variant; `eager` the other phase's too; `aot` goes through `cache`. */
  readonly mode?: "eager" | "lazy" | "aot";
  readonly cache?: HostedAotCache;
}

/** A tensor of a template. Its bytes are known if its shape is, and its place if it is a param. */
export interface TemplateEntry {
  readonly name: string;
  readonly dtype: DType;
  readonly shape: Shape;
  readonly bytes?: number;
  readonly region?: string;
  readonly offset?: number;
}

export type TemplateManifest = Readonly<Record<keyof BindingManifest, readonly TemplateEntry[]>>;

/** A module with its options, and the digest of all that its template depends on. */
interface Request {
  readonly key: string;
  readonly pipeline: CompilePipeline;
  compile(): LirTemplate;
}

function variantOf(module: Module, component: Component, options: ModelCompileOptions): [Binding, ModelCompileOptions] {
  demandKeys("a component", component, [
    "batch",
    "sequence",
    "phase",
    "kernelDispatch",
    "weightFormat",
    "mode",
    "cache",
  ]);
  const [batch, sequence] = [demandCount("batch", component.batch), demandCount("sequence", component.sequence)];
  const { phase, kernelDispatch = options.kernelDispatch, weightFormat = options.weightFormat } = component;
  demandAmong("phase", phase, PHASES);
  const own = { ...options, kernelDispatch, ...(weightFormat ? { weightFormat } : {}) };
  if (dataOf(module).stage !== "hir") return [{ phase, dims: { batch, sequence } }, own];
  const dims = { rows: phase === "decode" ? batch : batch * sequence, outputs: batch };
  const [sequences, maxRows] = [Math.max(batch, options.sequences ?? 1), Math.max(sequence, options.maxRows ?? 256)];
  return [
    { phase, dims, runtime: ["rows", "outputs"] },
    { ...own, sequences, maxRows },
  ];
}

/** Compiles a module once, and specializes it for each shape. It keeps one template, and the last Programs. */
export class ModelCompilePipeline {
  readonly device: DeviceProfile;
  readonly capacity: number;
  readonly #programs = new Map<string, Program>();
  readonly #stats = { templates: 0, specializations: 0 };
  #current: { readonly request: Request; readonly template: LirTemplate } | undefined;

  constructor(device: TargetDevice, capacity = 8) {
    this.device = profileOf(device);
    this.capacity = demandCount("capacity", capacity);
  }

  /** How often it has run the compiler. */
  get stats(): { readonly templates: number; readonly specializations: number } {
    return { ...this.#stats };
  }

  get size(): number {
    return this.#programs.size;
  }

  get isEmpty(): boolean {
    return this.size === 0;
  }

  get hasTemplate(): boolean {
    return this.#current !== undefined;
  }

  get templateResult(): LirTemplate | undefined {
    return this.#current?.template;
  }

  buildTemplate(module: Module, options: ModelCompileOptions = {}): LirTemplate {
    return this.#build(this.#request(module, options));
  }

  /** Builds it, unless the template in hand is of this very module and options. */
  ensureTemplate(module: Module, options: ModelCompileOptions = {}): LirTemplate {
    return this.#ensure(this.#request(module, options));
  }

  /** Of the template in hand. The result is not kept. */
  specializeTemplate(binding: Binding = {}): Program {
    const { request, template } = this.#demandCurrent();
    this.#stats.specializations++;
    return request.pipeline.specializeLir(template, binding);
  }

  /** As `getOrCompile`, for a template, by default the one in hand. */
  compileLir(binding: Binding = {}, lir?: LirTemplate): Program {
    return this.#program(lir ? this.#request(lir, {}) : this.#demandCurrent().request, binding);
  }

  getOrCompile(module: Module, binding: Binding = {}, options: ModelCompileOptions = {}): Program {
    return this.#program(this.#request(module, options), binding);
  }

  /** If the disk has the Program, no template is built. */
  getOrSpecializeAot(
    cache: HostedAotCache,
    module: Module,
    binding: Binding = {},
    options: ModelCompileOptions = {},
  ): Program {
    return this.#program(this.#request(module, options), binding, cache);
  }

  getOrCompileComponent(module: Module, component: Component, options: ModelCompileOptions = {}): Program {
    const [binding, own] = variantOf(module, component, options);
    const { mode = "lazy", cache, phase } = component;
    demandAmong("mode", mode, ["eager", "lazy", "aot"]);
    if ((mode === "aot") !== (cache !== undefined))
      throw new PlanrunError("input_invalid", "a component has a cache if, and only if, its mode is aot");
    if (mode === "eager")
      this.getOrCompileComponent(
        module,
        { ...component, phase: phase === "decode" ? "prefill" : "decode", mode: "lazy" },
        options,
      );
    return this.#program(this.#request(module, own), binding, cache);
  }

  contains(module: Module, variant: Binding | Component = {}, options: ModelCompileOptions = {}): boolean {
    const [binding, own] = "batch" in variant ? variantOf(module, variant, options) : [variant, options];
    return this.#programs.has(programKey(this.#request(module, own), binding));
  }

  templateBindingManifest(): TemplateManifest {
    const { template } = this.#demandCurrent();
    const { nodes, outputs } = template.graph;
    const entry = (name: string, { dtype, shape }: (typeof nodes)[number]): TemplateEntry => ({
      name,
      dtype,
      shape,
      ...(isConcrete(shape) ? { bytes: 4 * elementCount(shape) } : {}),
    });
    return {
      inputs: nodes.flatMap((node) =>
        node.op === "leaf" && node.leaf.kind === "input" ? [entry(node.leaf.name, node)] : [],
      ),
      params: paramEntries(template),
      outputs: outputs.map(({ name, node }) => entry(name, nodes[node])),
    };
  }

  /** Of the template in hand. */
  bindingManifestForBinding(binding: Binding = {}): BindingManifest {
    return this.compileLir(binding).variants[0].manifest;
  }

  bindingManifestForComponent(module: Module, component: Component, options?: ModelCompileOptions): BindingManifest {
    return this.getOrCompileComponent(module, component, options).variants[0].manifest;
  }

  #request(module: Module, options: ModelCompileOptions): Request {
    const entries = Object.entries(options).filter(([, value]) => value !== undefined);
    const [compile, lower] = [true, false].map((wanted) =>
      Object.fromEntries(entries.filter(([key]) => COMPILE_KEYS.includes(key) === wanted)),
    );
    const pipeline = new CompilePipeline(this.device, compile);
    const data = dataOf(module);
    return {
      key: digestText(canonicalJson([this.device, pipeline, lower]) + JSON.stringify(data)),
      pipeline,
      compile: () => pipeline.compileModule(module, lower),
    };
  }

  #build(request: Request): LirTemplate {
    this.#current = { request, template: request.compile() };
    this.#stats.templates++;
    return this.#current.template;
  }

  #ensure(request: Request): LirTemplate {
    return this.#current?.request.key === request.key ? this.#current.template : this.#build(request);
  }

  #demandCurrent(): { readonly request: Request; readonly template: LirTemplate } {
    if (this.#current) return this.#current;
    throw new PlanrunError("input_invalid", "there is no template yet", { hint: "call buildTemplate first" });
  }

  #program(request: Request, binding: Binding, cache?: HostedAotCache): Program {
    const key = programKey(request, binding);
    const known = this.#programs.get(key);
    const compile = (): Program => {
      if (known) return known;
      this.#ensure(request);
      return this.specializeTemplate(binding);
    };
    const program = cache ? cache.getOrCompile(key, compile) : compile();
    if (!known && this.size === this.capacity) this.#programs.delete(this.#programs.keys().next().value as string);
    this.#programs.set(key, known ?? program);
    return known ?? program;
  }
}

function programKey(
  { key }: Request,
  { dims = {}, values = {}, runtime = [], phase = "prefill", ...stray }: Binding,
): string {
  return key + canonicalJson([dims, values, runtime, phase, stray]);
}
