-- The tables of gateway.rs.
CREATE TABLE teams (
    id text PRIMARY KEY,
    budget numeric(12, 2),
    spend numeric(12, 2) NOT NULL DEFAULT 0,
    requests bigint NOT NULL DEFAULT 0,
    since timestamptz
);
CREATE TABLE api_keys (
    id text PRIMARY KEY,
    team text NOT NULL REFERENCES teams,
    budget numeric(12, 2),
    spend numeric(12, 2) NOT NULL DEFAULT 0,
    requests bigint NOT NULL DEFAULT 0,
    since timestamptz
);
INSERT INTO teams (id, budget) VALUES ('search', 100);
INSERT INTO api_keys (id, team, budget) VALUES ('trial', 'search', 10), ('unlimited', 'search', NULL);
