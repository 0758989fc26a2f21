import { parentPort } from "node:worker_threads";
import { cpuWorker } from "../engine/backends/cpu/worker.js";

parentPort?.on("message", cpuWorker());
