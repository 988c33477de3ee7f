-- One row for each message that has had its effect.
CREATE TABLE {schema}servicebus_inbox (
  at timestamptz NOT NULL DEFAULT now(),
  body_hash bigint NOT NULL,
  key bytea PRIMARY KEY
);
CREATE INDEX servicebus_inbox_at ON {schema}servicebus_inbox (at);

-- What a handler sends, until its message is completed.
CREATE TABLE {schema}servicebus_outputs (
  at timestamptz NOT NULL DEFAULT now(),
  place integer NOT NULL,
  inbox_key bytea PRIMARY KEY,
  origin bytea NOT NULL,
  state text NOT NULL,
  mask bytea NOT NULL,
  effects bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
-- Masked bytes do not compress.
ALTER TABLE {schema}servicebus_outputs ALTER effects SET STORAGE EXTERNAL;

-- A session's last committed state, until the broker has it.
CREATE TABLE {schema}servicebus_states (
  session bytea PRIMARY KEY,
  origin bytea NOT NULL,
  mask bytea NOT NULL,
  effects bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);

-- One row for each message that the relay has to send.
CREATE TABLE {schema}servicebus_outbox (
  id bigint GENERATED ALWAYS AS IDENTITY,
  at timestamptz NOT NULL DEFAULT now(),
  session_hash bigint,
  not_before timestamptz,
  attempts integer NOT NULL DEFAULT 0,
  lane smallint NOT NULL,
  destination text NOT NULL,
  error text,
  message bytea NOT NULL,
  PRIMARY KEY (lane, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
CREATE INDEX servicebus_outbox_due ON {schema}servicebus_outbox (not_before) WHERE lane = -1;
CREATE INDEX servicebus_outbox_held ON {schema}servicebus_outbox (session_hash, lane, id) WHERE lane < 0;

CREATE TABLE {schema}servicebus_version (version integer PRIMARY KEY);
INSERT INTO {schema}servicebus_version VALUES (1);
