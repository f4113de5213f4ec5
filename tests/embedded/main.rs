//! The crate and the command line on SQLite. These tests need no server.
#![allow(clippy::unwrap_used)]

mod api;
mod cli;
#[path = "../common/mod.rs"]
mod common;
mod crash;
mod feedback;

mod input;
mod journal;
mod letters;
mod reads;
mod scenarios;
mod sqlite;
mod sqlite_schemas;
mod takes;
