/** The part of the public API that is the same on every host. */

export type { HirModule } from "../graph/blocks.js";
export { type ErrorCode, PlanrunError } from "../host/errors.js";
export type { ModelReference, Progress } from "../host/host.js";
export type { DeviceProfile, DeviceSpec, Profile } from "../host/profile.js";
export type { ChatMessage } from "../models/chat.js";
export type { Model } from "../models/model.js";
export type { DeviceCapabilities, SessionCapabilities } from "../plan/capabilities.js";
export { type Diagnostic, PlanError } from "../plan/diagnostic.js";
export { ExecutionPlan, type ParseOptions } from "../plan/execution-plan.js";
export type { PlanDocument } from "../plan/schema.js";
export type { Program } from "../planner/program.js";
export { planExecution, type ValidatedPlan, type ValidateOptions } from "../validate/validated.js";
export type { Fallback, GenerationResult, GenerationStats, Reply, ReplyChunk } from "./generation/reply.js";
export type { GenerateOptions } from "./generation/settings.js";
export type { LoadOptions } from "./load.js";
export type { OpenOptions } from "./placement.js";
export type { Session } from "./session.js";
