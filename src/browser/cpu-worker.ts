import { cpuWorker } from "../engine/devices/backends/cpu/worker.js";

const receive = cpuWorker();
self.onmessage = ({ data }) => receive(data);
