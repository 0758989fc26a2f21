import { chmodSync, readdirSync, readFileSync, statSync } from "node:fs";
import { join, resolve } from "node:path";
import Ajv from "ajv";
import { describe, expect, it } from "vitest";
import { planrun, planrunJson } from "./support/cli.js";
import { CPU, WEBGPU } from "./support/devices.js";
import {
  editedModel,
  modelPath,
  planFile,
  planText,
  scratchFile,
  scratchFolder,
  scratchTree,
} from "./support/models.js";

const model = modelPath("llama-tied");
const HEAD = 'schema_version: 4\ndevice: { backend: cpu, device: "cpu:0" }\n';
const DEFAULTS = resolve("plans/profiles/webgpu-defaults.json");
const GPU = { backend: "webgpu", device: "gpu:0" };
const AFFINE = { mode: "affine", bits: 4, group_size: 64 };

describe("validate", () => {
  const cwd = scratchTree({
    "plans/base.yaml": "schema_version: 4\nlimits: { context_tokens: 64 }\n",
    "plans/tiers/small.yml": 'extends: ../base.yaml\ndevice: { backend: cpu, device: "cpu:0" }\n',
    "plans/machine.json": readFileSync(DEFAULTS),
    "plans/node_modules/x.yaml": "schema_version: 0",
    "bad/a, b.yaml": `${HEAD}limits:\n  kv_dtype: F16\n`,
    "odd.yaml": `${HEAD}"x\\n::error::\\e[2J%": 1\n`,
    "policy.yaml":
      "properties:\n  limits:\n    required: [device_memory_bytes]\n    properties:\n" +
      "      kv_dtype: { const: f32, description: Ask first. }\n      context_tokens: { maximum: 32 }\n",
    "typo.json": '{ "propertys": {} }',
  });
  const validate = (...args) => planrun(["validate", ...args], { cwd });

  it("underlines the fault, and says what is allowed", async () => {
    expect(
      (await validate("bad")).stdout,
    ).toBe(`bad/a, b.yaml:4:13: error[invalid_value]: limits.kv_dtype cannot be "F16"
 4 |   kv_dtype: F16
   |             ^^^
   = hint: did you mean "f16"? allowed: f32, f16, q8
bad/a, b.yaml: refused (stages run: structure)
`);
  });

  it("takes folders and globs, with bases and other files in them, and fails if they hold no plan", async () => {
    const { status, stdout } = await validate("plans", "plans/**/*.yml", "--format", "json");
    expect([status, JSON.parse(stdout).files.map(({ file }) => file)]).toEqual([
      0,
      ["plans/base.yaml", "plans/tiers/small.yml"],
    ]);
    for (const path of ["plans/base.yaml", "plans/*.json", "none/*"]) expect((await validate(path)).status).toBe(1);
  });

  it("writes GitHub annotations that a plan's text cannot break out of", async () => {
    const lines = (await validate("bad", "odd.yaml", "--format", "github")).stdout
      .split("\n")
      .filter((line) => line.startsWith("::"));
    expect(lines).toEqual([
      '::error file=bad/a%2C b.yaml,line=4,col=13,endColumn=16,title=invalid_value::limits.kv_dtype cannot be "F16"%0A' +
        'hint: did you mean "f16"? allowed: f32, f16, q8',
      expect.stringContaining('title=unknown_key::unknown key "x\\n::error::\\u001b[2J%25"'),
    ]);
  });

  it("writes SARIF", async () => {
    const { version, runs } = JSON.parse((await validate("bad", "--format", "sarif")).stdout);
    const physicalLocation = {
      artifactLocation: { uri: "bad/a%2C%20b.yaml" },
      region: { startLine: 4, startColumn: 13, endColumn: 16 },
    };
    expect([version, runs[0].tool.driver.rules[0].id]).toEqual(["2.1.0", "invalid_value"]);
    expect(runs[0].results).toMatchObject([
      { ruleId: "invalid_value", level: "error", locations: [{ physicalLocation }] },
    ]);
  });

  it("holds the resolved plan, defaults included, to a team's policy", async () => {
    const { diagnostics } = JSON.parse((await validate("plans", "--policy", "policy.yaml", "--format", "json")).stdout);
    expect(diagnostics.map(({ file, code, message, hint }) => [file, code, message, hint])).toEqual([
      ["plans/base.yaml", "policy_violation", "by the policy, limits.device_memory_bytes is required", undefined],
      [
        "plans/base.yaml",
        "policy_violation",
        'by the policy, limits.kv_dtype must be equal to constant, but is "f16"',
        'allowed: "f32". Ask first.',
      ],
      [
        "plans/base.yaml",
        "policy_violation",
        "by the policy, limits.context_tokens must be <= 32, but is 64",
        undefined,
      ],
    ]);
    expect(await validate("plans", "--policy", "typo.json")).toMatchObject({
      status: 1,
      stderr: expect.stringContaining("propertys"),
    });
  });

  it.each(readdirSync("plans/profiles"))(
    "the profile %s meets its schema, and a plan for its device passes",
    async (name) => {
      const path = resolve("plans/profiles", name);
      const profile = JSON.parse(readFileSync(path));
      expect(new Ajv().validate(JSON.parse(readFileSync("schemas/profile.schema.json")), profile)).toBe(true);
      const { backend, device } = profile.devices[0];
      expect(
        (await validate(planFile({ device: { backend, device }, device_profile: path }), "--model", model, "--strict"))
          .status,
      ).toBe(0);
    },
  );
});

describe("explain", () => {
  it.each([WEBGPU, CPU])(
    "predicts the allocator's peak on $backend to the byte, and that limit runs while one byte less is refused",
    async (device) => {
      const keys = { model, device, weight_transformation: AFFINE };
      const { memory, dispatches_per_token, untransformed } = await planrunJson(["explain", planFile(keys)]);
      const generate = (device_memory_bytes) =>
        planrun([
          "generate",
          planFile({ ...keys, limits: { device_memory_bytes } }),
          "--tokens",
          "5,6",
          "--max-tokens",
          "3",
          "--top-p",
          "0.9",
          "--ignore-eos",
          "--logits",
        ]);
      const { stats } = JSON.parse((await generate(memory.device_bytes)).stdout);
      expect(stats).toMatchObject({
        device_peak_bytes: memory.device_bytes,
        device_weight_peak_bytes: memory.weight_bytes,
        dispatches_per_token,
      });
      expect(memory.weight_bytes + memory.state_bytes + memory.arena_bytes + memory.table_bytes + memory.io_bytes).toBe(
        memory.device_bytes,
      );
      expect(await generate(memory.device_bytes - 1)).toMatchObject({
        status: 1,
        stderr: expect.stringContaining(`needs ${memory.device_bytes} bytes`),
      });
      expect(untransformed).toEqual(
        [0, 1].flatMap((layer) =>
          ["self_attn.o_proj", "mlp.down_proj"].map((name) => `model.layers.${layer}.${name}.weight`),
        ),
      );
    },
  );

  it("shows the chain and a folded schedule, and writes a page in which a name is only text", async () => {
    const plan = scratchFile("<img src=x>.yaml", planText({ model, device: CPU, fallback: [GPU, WEBGPU] }));
    const page = join(scratchFolder(), "page.html");
    const { stdout } = await planrun(["explain", plan, "--profile", DEFAULTS, "--html", page]);
    expect(stdout).toMatch(
      /device +webgpu\/gpu:0.*\nskipped +cpu\/cpu:0.*\nif it fails +webgpu[\s\S]*layers\.0-1 +attention: rms_norm\n/,
    );
    const html = readFileSync(page, "utf8");
    expect(html).toContain("&#60;img src=x&#62;.yaml");
    expect(html).not.toMatch(/<img|<script|https?:|NaN|undefined/);
    expect(html.match(/<rect class="life"/g).length).toBeGreaterThan(30);
  });
});

describe("diff", () => {
  const before = planFile({ model, device: GPU });
  const diff = (keys, format) =>
    planrun(["diff", before, planFile({ model, device: GPU, ...keys }), "--profile", DEFAULTS, "--format", format]);

  it("gives the changed choices and their effect", async () => {
    const {
      changes,
      effects,
      new: after,
    } = JSON.parse((await diff({ limits: { context_tokens: 80 } }, "json")).stdout);
    expect(changes).toEqual([{ path: "/limits/context_tokens", key: "limits.context_tokens", old: null, new: 80 }]);
    expect(effects.find(({ name }) => name === "state_bytes")).toMatchObject({
      new: after.memory.state_bytes,
      change: -(80 * 2 * 2 * 48 * 2 + 256),
    });
    expect(await diff({}, "text")).toMatchObject({ status: 0, stdout: expect.stringContaining("the same choices") });
  });

  it("in Markdown keeps a plan's text in its cell, and fails if the new plan is refused", async () => {
    const { status, stdout } = await diff(
      { generation: { stop: "a|`b`" }, limits: { device_memory_bytes: 9 } },
      "markdown",
    );
    expect(status).toBe(1);
    expect(stdout).toContain('| `generation.stop` | not set | `` "a\\|`b`" `` |');
    expect(stdout).toMatch(/The new plan is refused.\n\n```\n.*over_budget/);
  });
});

describe("init", () => {
  const init = async (...flags) => {
    const { stdout } = await planrun(["init", "--model", "tests/fixtures/models/llama-tied", ...flags]);
    return {
      text: stdout,
      ...(await planrunJson(["explain", scratchFile("plan.yaml", stdout), ...flags.slice(0, 2)])),
    };
  };

  it("keeps the checkpoint's weights where they fit, and gives up only what it must", async () => {
    const roomy = await init("--profile", DEFAULTS);
    expect(roomy).toMatchObject({
      device: GPU,
      plan: { weight_transformation: { mode: "preserve_checkpoint" } },
      text: expect.stringContaining("# The weights fit"),
    });
    const tight = await init("--profile", DEFAULTS, "--memory", "200KiB");
    expect(tight).toMatchObject({
      model: { context_tokens: 160 },
      plan: { weight_transformation: { mode: "affine", group_size: 32 } },
    });
    expect(tight.memory.device_bytes).toBeLessThanOrEqual(200 * 1024);
    expect(await planrun(["init", "--model", model, "--memory", "1KiB"])).toMatchObject({
      status: 1,
      stdout: "",
      stderr: expect.stringContaining("at the least, the plan needs"),
    });
  });

  it("is what generate uses when there is no plan, and it says so", async () => {
    const { status, stderr } = await planrun([
      "generate",
      "--model",
      editedModel("gpt2", {}),
      "--tokens",
      "1",
      "--max-tokens",
      "1",
    ]);
    expect([status, stderr]).toEqual([0, expect.stringContaining("planrun init would write")]);
    expect((await planrun(["generate", "--tokens", "1"])).status).toBe(2);
  });
});

describe("fmt", () => {
  it.each([
    [
      "plan.yaml",
      "# Mine.\r\nlimits:\r\n    device_memory_bytes: 1 KiB # ours\r\n# Where.\r\ndevice: {device: 'cpu:0', backend: cpu}\r\n" +
        "required_capabilities:\r\n  persistent_cache: true # chat\r\n  transfers: false\r\nschema_version: 2\r\nmax_mapped_shards: 3\r\n",
      "# Mine.\nschema_version: 4\n# Where.\ndevice: { backend: cpu, device: 'cpu:0' }\nmax_cached_shards: 3\n" +
        "required_device_capabilities:\n  transfers: false\n" +
        "required_session_capabilities:\n  persistent_cache: true # chat\nlimits:\n  device_memory_bytes: 1024 # 1 KiB; ours\n",
    ],
    [
      "plan.json",
      '// Mine.\n{\n\t"device": {"device": "cpu:0", /* why */ "backend": "cpu"},\n"schema_version": 4 // new\n}',
      '// Mine.\n{\n  // new\n  "schema_version": 4,\n  "device": {\n    // why\n    "backend": "cpu",\n    "device": "cpu:0"\n  }\n}\n',
    ],
  ])("rewrites %s in canonical form, with its comments, line ends and permissions", async (name, before, after) => {
    const path = scratchFile(name, before);
    chmodSync(path, 0o600);
    expect([(await planrun(["fmt", "--check", path])).status, readFileSync(path, "utf8")]).toEqual([1, before]);
    await planrun(["fmt", path]);
    expect([
      readFileSync(path, "utf8"),
      statSync(path).mode & 0o777,
      (await planrun(["fmt", "--check", path])).status,
    ]).toEqual([before.includes("\r") ? after.replaceAll("\n", "\r\n") : after, 0o600, 0]);
  });

  it("keeps an order that anchors need, leaves a faulty plan alone, and prints a resolved one", async () => {
    const files = {
      "a.yaml": 'schema_version: 4\nfallback:\n  - &d { backend: cpu, device: "cpu:0" }\ndevice: *d\n',
      "b.yaml": `extra:   1\n${HEAD}`,
      "c.yaml": "extends: a.yaml\n",
    };
    const cwd = scratchTree(files);
    expect((await planrun(["fmt", "."], { cwd })).status).toBe(1);
    expect((await planrun(["fmt", "c.yaml", "--resolve"], { cwd })).stdout).toMatch(
      /^schema_version: 4\ndevice:\n {2}backend: cpu\n[\s\S]*fallback:/,
    );
    for (const [name, text] of Object.entries(files)) expect(readFileSync(join(cwd, name), "utf8")).toBe(text);
  });
});
