import { existsSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";

const cache = process.env.PLANRUN_CACHE || join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "planrun");
const installed = join(cache, "drivers/mpich/bin/mpiexec");

/**
 * The launcher and its flags: PLANRUN_TEST_MPIEXEC, else what `npm run drivers -- mpich` installs, else the system's.
 * Open MPI's needs `--oversubscribe --output :raw`.
 */
export const MPIEXEC = process.env.PLANRUN_TEST_MPIEXEC?.split(" ") ?? [existsSync(installed) ? installed : "mpiexec"];
