const pending = [];

/** Test files share their process's modules, so a helper's own `afterAll` would run for the first file alone. */
export const afterThisFile = (action) => pending.push(action);

export async function cleanUp() {
  for (const action of pending.splice(0)) await action();
}
