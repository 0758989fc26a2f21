import { parentPort } from "node:worker_threads";
import { cpuWorker } from "../engine/devices/backends/cpu/worker.js";

parentPort?.on("message", cpuWorker());
