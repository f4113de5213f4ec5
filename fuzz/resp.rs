//! Any bytes give the same commands and the same reply's end, in whatever pieces they come.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| coalescer_resp::fuzz_resp(bytes));
