/** What the engine tells each thread, in order. Memories and kernels are numbered as they arrive. */
export type SetupMessage =
  | { readonly kind: "bank"; readonly memory: WebAssembly.Memory; readonly accessors: WebAssembly.Module }
  /** `banks[0]` is the memory that the kernel runs in. Each of `phases` becomes the next function. */
  | {
      readonly kind: "kernel";
      readonly module: WebAssembly.Module;
      readonly banks: readonly number[];
      readonly phases: readonly string[];
    }
  | { readonly kind: "release"; readonly firstFunction: number; readonly count: number };

/** After `MAX_WASM_BINDINGS` addresses comes the thread's number. Whatever is left out is 0. */
export type PhaseFunction = (from: number, to: number, rows: number, ...addresses: number[]) => void;

function released(): never {
  throw new Error("the kernel has been released");
}

/** One thread's instances of every kernel. The compiled code is shared among threads; the globals are not. */
export class Instances {
  readonly functions: PhaseFunction[] = [];
  readonly #banks: WebAssembly.ModuleImports[] = [];

  apply(message: SetupMessage): void {
    if (message.kind === "bank") {
      const { memory, accessors } = message;
      this.#banks.push({ memory, ...new WebAssembly.Instance(accessors, { bank0: { memory } }).exports });
      return;
    }
    if (message.kind === "release") {
      this.functions.fill(released, message.firstFunction, message.firstFunction + message.count);
      return;
    }
    const imports = Object.fromEntries(message.banks.map((bank, index) => [`bank${index}`, this.#banks[bank]]));
    const { exports } = new WebAssembly.Instance(message.module, imports);
    for (const phase of message.phases) this.functions.push(exports[phase] as PhaseFunction);
  }
}
