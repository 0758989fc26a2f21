import { CODES, isDiagnosticCode } from "../plan/codes.js";
import type { Diagnostic } from "../plan/diagnostic.js";

/** Diagnostics in the formats that CI systems show beside a pull request's lines. */

const fullMessage = ({ message, hint }: Diagnostic): string => (hint ? `${message}\nhint: ${hint}` : message);

/** A workflow command is one line, so a plan's text must not be able to end it or begin another. */
export function githubAnnotation(diagnostic: Diagnostic): string {
  const { file, line, column, severity, code, excerpt } = diagnostic;
  const encode = (text: string, special: RegExp): string =>
    text.replace(special, (character) => (character === "#" ? "# " : encodeURIComponent(character)));
  const properties = Object.entries({
    file,
    line,
    col: column,
    endColumn: column + (excerpt?.length ?? 0),
    title: code,
  });
  const stated = properties.map(([name, value]) => `${name}=${encode(String(value), /[%\r\n:,]/g)}`);
  return `::${severity} ${stated.join(",")}::${encode(fullMessage(diagnostic), /[%\r\n]|#(?=#\[)/g)}`;
}

/** SARIF 2.1.0. `uriOf` gives a file's URI. */
export function sarifLog(diagnostics: readonly Diagnostic[], version: string, uriOf: (file: string) => string): object {
  const codes = [...new Set(diagnostics.map(({ code }) => code))].sort();
  const rules = codes.map((id) => ({ id, shortDescription: { text: isDiagnosticCode(id) ? CODES[id] : id } }));
  const results = diagnostics.map((diagnostic) => {
    const { file, line, column, severity, code, excerpt } = diagnostic;
    const region = { startLine: line, startColumn: column, endColumn: column + (excerpt?.length ?? 0) };
    return {
      ruleId: code,
      ruleIndex: codes.indexOf(code),
      level: severity,
      message: { text: fullMessage(diagnostic) },
      locations: [{ physicalLocation: { artifactLocation: { uri: uriOf(file) }, region } }],
    };
  });
  return {
    $schema: "https://json.schemastore.org/sarif-2.1.0.json",
    version: "2.1.0",
    runs: [{ tool: { driver: { name: "planrun", version, rules } }, columnKind: "utf16CodeUnits", results }],
  };
}
