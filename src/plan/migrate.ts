import { isRecord, quote } from "../host/text.js";
import { type Finding, fault, type Path, warning } from "./diagnostic.js";
import { SCHEMA_VERSION } from "./schema.js";

export interface Migration {
  readonly document: Record<string, unknown>;
  readonly findings: Finding[];
  /** Maps a path in the migrated document back to the text as written. */
  originalPath(path: Path): Path;
}

/** Each key of version 4 that version 2 spelt differently. */
const RENAMED_SINCE_2: Record<string, string> = {
  max_cached_shards: "max_mapped_shards",
  required_device_capabilities: "required_capabilities",
  required_session_capabilities: "required_capabilities",
};

function fromVersion2(old: Record<string, unknown>): Migration {
  const { max_mapped_shards, required_capabilities, ...rest } = old;
  const { persistent_cache, ...deviceFlags } = isRecord(required_capabilities) ? required_capabilities : {};
  const tooNew = Object.keys(RENAMED_SINCE_2).filter((key) => key in old);
  return {
    document: {
      ...rest,
      schema_version: SCHEMA_VERSION,
      max_cached_shards: max_mapped_shards,
      required_device_capabilities: isRecord(required_capabilities) ? deviceFlags : required_capabilities,
      required_session_capabilities: persistent_cache === undefined ? undefined : { persistent_cache },
    },
    findings: [
      warning(
        "old_version",
        ["schema_version"],
        `schema_version 2 was migrated to ${SCHEMA_VERSION}`,
        "planrun fmt rewrites the file",
      ),
      ...tooNew.map((key) => ({
        ...fault(
          "unknown_key",
          [key],
          `${quote(key)} is not a key of version 2`,
          `version 2 has ${RENAMED_SINCE_2[key]}`,
        ),
        atKey: true,
      })),
    ],
    originalPath: ([head, ...tail]) =>
      head === undefined ? [] : [Object.hasOwn(RENAMED_SINCE_2, head) ? RENAMED_SINCE_2[head] : head, ...tail],
  };
}

/** Brings a document of any readable version to the current one. Other versions are left for the schema to refuse. */
export function migrate(document: Record<string, unknown>): Migration {
  return document.schema_version === 2
    ? fromVersion2(document)
    : { document, findings: [], originalPath: (path) => path };
}
