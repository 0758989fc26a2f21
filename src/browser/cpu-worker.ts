import { cpuWorker } from "../engine/backends/cpu/worker.js";

const receive = cpuWorker();
self.onmessage = ({ data }) => receive(data);
