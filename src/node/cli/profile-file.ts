import { isDeepStrictEqual } from "node:util";
import { applyEdits, type JSONPath, modify } from "jsonc-parser";
import { type DeviceProfile, deviceName, type Profile } from "../../host/profile.js";
import { decodeText } from "../../host/text.js";
import { readProfileFile } from "../../plan/files.js";
import { valueAt } from "../../plan/issues.js";
import { MAX_PLAN_BYTES } from "../../plan/source.js";
import { nodeDisk } from "../disk.js";
import { saveFile, statIfPresent } from "../files.js";

/** A profile that a command writes to. Only the values that it sets change, so comments and a user's own figures stay. */
export class ProfileFile {
  readonly #path: string;
  #profile: Profile;
  #text: string;

  private constructor(path: string, profile: Profile, text: string) {
    this.#path = path;
    this.#profile = profile;
    this.#text = text;
  }

  /** One that does not exist starts as `machine`. A file that holds anything but a profile is refused. */
  static async open(path: string, machine: Profile): Promise<ProfileFile> {
    const found = await statIfPresent(path);
    if (!found?.isFile() || found.size === 0)
      return new ProfileFile(path, machine, `${JSON.stringify(machine, null, 2)}\n`);
    return new ProfileFile(path, readProfileFile(nodeDisk, path), decodeText(nodeDisk.read(path, MAX_PLAN_BYTES)));
  }

  /** As it was opened, with any devices that were added. */
  get profile(): Profile {
    return this.#profile;
  }

  /** Sets values of a device, each by its path within it. A profile that lacks the device gets it as given. */
  set(device: DeviceProfile, values: readonly (readonly [JSONPath, unknown])[]): void {
    const { devices } = this.#profile;
    let index = devices.findIndex((other) => deviceName(other) === deviceName(device));
    if (index < 0) {
      index = devices.length;
      this.#edit(["devices", index], device);
      this.#profile = { ...this.#profile, devices: [...devices, device] };
    }
    for (const [path, value] of values)
      if (!isDeepStrictEqual(valueAt(this.#profile.devices[index], path), value))
        this.#edit(["devices", index, ...path], value);
  }

  save(): Promise<void> {
    return saveFile(this.#path, this.#text);
  }

  #edit(path: JSONPath, value: unknown): void {
    const indent = /^[ \t]+(?=")/m.exec(this.#text)?.[0] ?? "  ";
    const formattingOptions = { insertSpaces: indent[0] === " ", tabSize: indent.length };
    this.#text = applyEdits(this.#text, modify(this.#text, path, value, { formattingOptions }));
  }
}
