//! The crate and the command line on SQLite. These tests need no server.
#![allow(clippy::unwrap_used)]

#[macro_use]
extern crate coalescer_deadline;

mod api;
mod bounds;
mod check;
mod cli;
#[path = "../common/mod.rs"]
mod common;
mod crash;
mod expiry;
mod feedback;
mod full_disk;
mod history;
mod ids;
mod in_memory;
mod input;
mod isolation;
mod journal;
mod letters;
mod limits;
mod local_answers;
mod missing_rows;
mod mistakes;
mod own_sink;
mod reads;
mod rejections;
mod relations;
mod restored;
mod resume;
mod rules;
mod running;
mod scenarios;
mod secrets;
mod sqlite;
mod sqlite_schemas;
mod stalled;
mod takes;
mod threads;
mod unread;
mod withdrawal;
