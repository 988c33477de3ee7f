// What the server answers. Times are in Unix milliseconds, and sequence numbers are strings.

export interface About {
  namespace: string;
  allow_changes: boolean;
}

/** A time, and the active and dead messages then. */
export type Sample = [number, number, number];

export interface Counted {
  path: string;
  kind: "queue" | "topic" | "subscription";
  active: number;
  scheduled: number;
  dead_letters: number;
  transfer_dead_letters: number;
  active_per_second: number | null;
  dead_letters_per_second: number | null;
  empty_in_seconds: number | null;
  subscriptions: number;
  is_counting: boolean;
  notes: string;
  history: Sample[];
}

export interface Overview {
  entities: Counted[];
  matching: number;
  total: { entities: number; active: number; scheduled: number; dead_letters: number };
  history: Sample[];
  is_partial: boolean;
  counted_at: number | null;
  fault: string | null;
}

export interface Description {
  settings: [string, string][];
  rules: [string, string][] | null;
}

export interface Selection {
  message_id?: string;
  session_id?: string;
  subject?: string;
  kind?: string;
  reason?: string;
  match?: string;
  sequence_number?: string;
  deferred?: boolean;
}

export interface Summary {
  number: string;
  enqueued_at: number | null;
  due_at: number | null;
  message_id: string | null;
  session_id: string | null;
  subject: string | null;
  reason: string | null;
  size: number;
  preview: string;
}

export interface Found {
  messages: Summary[];
  looked_at: number;
  malformed: number;
  next: string | null;
}

export interface Property {
  name: string;
  type: string;
  text: string;
}

export interface Body {
  form: "text" | "hex" | "value";
  text: string;
  size: number;
  is_cut: boolean;
  is_unpacked: boolean;
  is_editable: boolean;
}

export interface Detail extends Summary {
  state: "active" | "scheduled" | "deferred" | "dead";
  kind: string | null;
  description: string | null;
  attempts: string;
  trace_id: string | null;
  fields: [string, string][];
  properties: Property[];
  annotations: Property[];
  body: Body;
  has_line: boolean;
}

export interface Draft {
  fields: Record<string, string>;
  properties: Property[];
}

export interface Cause {
  kind: string | null;
  reason: string | null;
  description: string | null;
  count: number;
  oldest: string | null;
  newest: string | null;
}

export interface Scan {
  state: "running" | "whole" | "partial";
  causes: Cause[];
  looked_at: number;
  left_out: number;
  started_at: number;
  fault: string | null;
}

export interface Sessions {
  sessions: { id: string; first: Summary | null }[];
  has_more: boolean;
  is_whole: boolean;
}

export interface Change {
  action: "replay" | "move" | "purge" | "cancel" | "send";
  path: string;
  selection?: Selection;
  to?: string;
  limit?: number;
  rate?: number;
  careful?: boolean;
  body?: string;
  line?: string;
  delay?: string;
  time_to_live?: string;
}

export interface Job {
  id: number;
  action: Change["action"];
  path: string;
  to: string | null;
  state: "counting" | "asking" | "running" | "done" | "failed" | "cancelled";
  count: number;
  done: number;
  is_watching: boolean;
  notes: string[];
  outcome: string | null;
  command: string;
  started_at: number;
}

export interface Fault {
  text: string;
}

export interface Processor {
  entity: string;
  state: string | null;
  cause: Fault | null;
  stalled: Fault | null;
  stuck: boolean | null;
  concurrency: number | null;
  in_handlers: number | null;
  parked: number | null;
  parking_full: boolean | null;
  completed: number | null;
  failed: number | null;
  dead_lettered: number | null;
  oldest_handler_seconds: number | null;
  oldest_row_seconds: number | null;
  oldest_parked: { age_seconds: number; last_error: Fault } | null;
}

export interface Consumer {
  url: string;
  fault: string | null;
  health: {
    live: boolean;
    ready: boolean;
    working: boolean | null;
    processors: Processor[];
    relays: Processor[];
  } | null;
}

export type Child = Node | string | null | undefined | false | Child[];

/** A screen. Its signal is aborted when the user leaves it. */
export type View = (query: URLSearchParams, signal: AbortSignal) => Child;
