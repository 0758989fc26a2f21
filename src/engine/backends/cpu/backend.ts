import assemble from "watr/compile";
import { messageOf, PlanrunError } from "../../../host/errors.js";
import type { Host } from "../../../host/host.js";
import type { DeviceProfile } from "../../../host/profile.js";
import { type Kernel, rowCount } from "../../../kernels/kernel.js";
import { evaluateKernel } from "../../../kernels/reference/evaluate.js";
import { generateWasm, hotBinding, type WasmDescription } from "../../../kernels/wasm/index.js";
import { accessorSource, type WasmPhase } from "../../../kernels/wasm/module.js";
import type { Region } from "../../../planner/program.js";
import type { Backend, BufferRange, Read } from "../backend.js";
import { Banks, type CpuBuffer } from "./banks.js";
import type { Task } from "./board.js";
import { ThreadPool } from "./pool.js";

interface Code {
  readonly module: WebAssembly.Module;
  readonly phases: readonly WasmPhase[];
}

interface BoundKernel {
  readonly kernel: Kernel;
  readonly buffers: readonly BufferRange<CpuBuffer>[];
  readonly addresses: readonly number[];
  /** Absent for a kernel that runs in JavaScript. */
  readonly installed?: { readonly phases: readonly WasmPhase[]; readonly firstFunction: number };
}

/** In nanoseconds. A shorter chunk costs more to hand out than it saves; a longer one holds the event loop. */
const [SHORTEST_CHUNK, LONGEST_CHUNK] = [3_000, 1_000_000];
/** Enough that a thread which falls behind leaves little for the others to wait on. */
const CHUNKS_PER_THREAD = 4;

const WASM_MEMORY_BYTES = 2 ** 32;

function cached<T>(cache: Map<string, T>, key: string, create: () => T): T {
  const value = cache.get(key) ?? create();
  cache.set(key, value);
  return value;
}

class CpuBackend implements Backend<CpuBuffer, Kernel, BoundKernel> {
  readonly #threads: number;
  readonly #relaxedSimd: boolean;
  #pool: ThreadPool | undefined;
  #banks: Banks | undefined;
  readonly #code = new Map<string, Code>();
  readonly #installed = new Map<string, NonNullable<BoundKernel["installed"]>>();

  constructor(host: Host, profile: DeviceProfile, onNotice?: (message: string) => void) {
    const threads = profile.threads ?? 1;
    this.#threads = host.cpu.sharedMemory ? threads : 1;
    if (!host.cpu.sharedMemory) onNotice?.("shared memory is not available here, so the cpu device runs on one thread");
    this.#relaxedSimd = profile.features.includes("relaxed-simd");
    const shared = this.#threads > 1;
    const accessors = new WebAssembly.Module(assemble(accessorSource(shared)) as BufferSource);
    const pool = new ThreadPool(host, this.#threads, onNotice);
    this.#pool = pool;
    this.#banks = new Banks(shared, profile.limits.maxMemorySize ?? WASM_MEMORY_BYTES, (memory) =>
      pool.install({ kind: "bank", memory, accessors }),
    );
  }

  async createBuffer(region: Region, beside?: CpuBuffer): Promise<CpuBuffer> {
    return this.#live().banks.allocate(region, beside);
  }

  destroyBuffer(buffer: CpuBuffer): void {
    this.#banks?.free(buffer);
  }

  write(buffer: CpuBuffer, offset: number, bytes: Uint8Array): void {
    this.#live().banks.view(buffer, offset, bytes.length).set(bytes);
  }

  /** Compiles for the usual case, with every binding in one memory. `bind` compiles for any other. */
  async compile(kernel: Kernel): Promise<Kernel> {
    if (kernel.kind !== "sample")
      this.#codeOf(
        kernel,
        kernel.writable.map(() => 0),
      );
    return kernel;
  }

  release({ key }: Kernel): void {
    for (const name of this.#code.keys()) if (name.startsWith(key)) this.#code.delete(name);
    for (const [name, { firstFunction, phases }] of this.#installed) {
      if (!name.startsWith(key)) continue;
      this.#installed.delete(name);
      this.#pool?.install({ kind: "release", firstFunction, count: phases.length });
    }
  }

  bind(kernel: Kernel, buffers: readonly BufferRange<CpuBuffer>[]): BoundKernel {
    const addresses = buffers.map(({ buffer, offset }) => buffer.offset + offset);
    if (kernel.kind === "sample") return { kernel, buffers, addresses };
    const homes = buffers.map(({ buffer }) => buffer.bank);
    const banks = [...new Set([homes[hotBinding(kernel)], ...homes])];
    const installed = cached(this.#installed, `${kernel.key} ${homes}`, () => {
      const { module, phases } = this.#codeOf(
        kernel,
        homes.map((bank) => banks.indexOf(bank)),
      );
      return {
        phases,
        firstFunction: this.#live().pool.install({
          kind: "kernel",
          module,
          banks,
          phases: phases.map(({ name }) => name),
        }),
      };
    });
    return { kernel, buffers, addresses, installed };
  }

  async submit(steps: readonly BoundKernel[], dims: Int32Array, reads: readonly Read<CpuBuffer>[]): Promise<void> {
    const { pool, banks } = this.#live();
    const view = ({ buffer, offset, bytes }: BufferRange<CpuBuffer>): Uint8Array => banks.view(buffer, offset, bytes);
    const tasks: Task[] = [];
    for (const { kernel, buffers, addresses, installed } of steps) {
      const rows = rowCount(kernel.rows, dims);
      if (!installed) {
        await pool.run(tasks.splice(0));
        evaluateKernel(kernel, buffers.map(view), rows);
        continue;
      }
      for (const [index, phase] of installed.phases.entries()) {
        const [units, time] = [phase.units(rows), phase.nanoseconds(rows)];
        const shared = this.#threads === 1 ? 1 : Math.min(time / SHORTEST_CHUNK, this.#threads * CHUNKS_PER_THREAD);
        const chunks = Math.min(units, Math.ceil(Math.max(1, shared, time / LONGEST_CHUNK)));
        tasks.push({ functionIndex: installed.firstFunction + index, units, chunks, rows, addresses });
      }
    }
    if (tasks.length > 0) await pool.run(tasks);
    for (const { source, target } of reads) target.set(view(source));
  }

  /** A WebAssembly memory cannot be freed, only let go of, so every reference to one is dropped here. */
  async dispose(): Promise<void> {
    const pool = this.#pool;
    [this.#pool, this.#banks] = [undefined, undefined];
    await pool?.dispose();
  }

  #live(): { pool: ThreadPool; banks: Banks } {
    if (!this.#pool || !this.#banks) throw new PlanrunError("device_lost", "the cpu device has been disposed");
    return { pool: this.#pool, banks: this.#banks };
  }

  #codeOf(kernel: WasmDescription & Kernel, banks: readonly number[]): Code {
    return cached(this.#code, `${kernel.key} ${banks}`, () => {
      try {
        const { source, phases } = generateWasm(kernel, {
          relaxedSimd: this.#relaxedSimd,
          sharedMemory: this.#threads > 1,
          banks,
        });
        return { module: new WebAssembly.Module(assemble(source) as BufferSource), phases };
      } catch (cause) {
        throw new PlanrunError(
          "compile_failed",
          `the cpu device failed while compiling ${kernel.name}: ${messageOf(cause)}`,
          { cause },
        );
      }
    });
  }
}

export function openCpu(host: Host, profile: DeviceProfile, onNotice?: (message: string) => void): Backend {
  return new CpuBackend(host, profile, onNotice);
}
