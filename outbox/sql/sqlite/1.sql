-- One row for each message that has had its effect. Times are seconds since 1970.
CREATE TABLE servicebus_inbox (
  at REAL NOT NULL DEFAULT (unixepoch('subsec')),
  body_hash INTEGER NOT NULL,
  key BLOB PRIMARY KEY
) WITHOUT ROWID;
CREATE INDEX servicebus_inbox_at ON servicebus_inbox (at);

-- What a handler sends, until its message is completed.
CREATE TABLE servicebus_outputs (
  at REAL NOT NULL DEFAULT (unixepoch('subsec')),
  place INTEGER NOT NULL,
  inbox_key BLOB PRIMARY KEY,
  origin BLOB NOT NULL,
  state TEXT NOT NULL,
  mask BLOB NOT NULL,
  effects BLOB NOT NULL
);

-- A session's last committed state, until the broker has it.
CREATE TABLE servicebus_states (
  session BLOB PRIMARY KEY,
  origin BLOB NOT NULL,
  mask BLOB NOT NULL,
  effects BLOB NOT NULL
);

-- One row for each message that the relay has to send.
CREATE TABLE servicebus_outbox (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  at REAL NOT NULL DEFAULT (unixepoch('subsec')),
  session_hash INTEGER,
  not_before REAL,
  attempts INTEGER NOT NULL DEFAULT 0,
  lane INTEGER NOT NULL,
  destination TEXT NOT NULL,
  error TEXT,
  message BLOB NOT NULL
);
CREATE INDEX servicebus_outbox_lane ON servicebus_outbox (lane, id);
CREATE INDEX servicebus_outbox_due ON servicebus_outbox (not_before) WHERE lane = -1;
CREATE INDEX servicebus_outbox_held ON servicebus_outbox (session_hash, lane, id) WHERE lane < 0;

CREATE TABLE servicebus_version (version INTEGER PRIMARY KEY);
INSERT INTO servicebus_version VALUES (1);
